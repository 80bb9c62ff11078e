"""The built-in compiler: ONNX in, a captured TinyJit out."""

from typing import Any

import numpy as np
from tinygrad import Device, TinyJit

from prebuilt.inputs import onnx
from prebuilt.qualify.sources import synthetic
from prebuilt.worker import compat, model, progress, saving
from prebuilt.worker.adreno import work_groups
from prebuilt.worker.kernel_cache import Lowering
from prebuilt.worker.metadata import extract
from prebuilt.worker.startup import SETTINGS

CAPTURE_SEED, REPLAY_SEED = 1, 2


def compile_model(
    source: str,
    output: str,
    expected: str,
    metadata: str | None,
    input_shapes: dict[str, list[int]],
    all_outputs: bool,
) -> dict[str, Any]:
    lowering = Lowering()
    progress.phase("reading the model")
    if metadata:
        extract(source, metadata, input_shapes)
    graph = onnx.read(source)
    inputs = onnx.as_called(graph.inputs, input_shapes)
    jit = TinyJit(model.function_of(source, all_outputs), prune=True)
    Device.default.synchronize()

    # A JIT's first call is a plain run, which gives the replay check its answers at no cost.
    progress.phase("running it without the JIT")
    plain = jit(**model.as_tensors(synthetic(inputs, REPLAY_SEED)))
    np.savez(expected, *model.as_arrays(plain, next(iter(graph.outputs))).values())
    del plain

    progress.phase("capturing")
    jit(**model.as_tensors(synthetic(inputs, CAPTURE_SEED)))
    Device.default.synchronize()
    saving.save(jit, output)

    kernels = compat.kernels(jit.captured)
    if table := SETTINGS.get("work_groups"):
        tuned = work_groups.tuned_count(table, kernels)
        progress.notice(f"{tuned} of {len(kernels)} kernels use a work-group size from the table")
    return {"kernels": len(kernels), "lowered": lowering.count}
