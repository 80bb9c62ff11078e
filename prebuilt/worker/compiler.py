"""The built-in compiler: ONNX in, a captured TinyJit out."""

import numpy as np
from tinygrad import Device, TinyJit

from prebuilt.qualify.sources import synthetic
from prebuilt.scan import onnx
from prebuilt.tasks.compiling import Compile, Compiled, Extract
from prebuilt.worker import compat, lowering, model, progress, saving
from prebuilt.worker.adreno import work_groups
from prebuilt.worker.metadata import extract
from prebuilt.worker.settings import SETTINGS

CAPTURE_SEED, REPLAY_SEED = 1, 2


def compile_model(request: Compile) -> Compiled:
    source, output, metadata, input_shapes, all_outputs, expected = request.model
    assert expected
    progress.phase("reading the model")
    if request.writes_metadata:
        extract(Extract(source, metadata, input_shapes))
    graph = onnx.read(source)
    inputs = onnx.as_called(graph.inputs, input_shapes)
    jit = TinyJit(model.function_of(str(source), all_outputs), prune=True)
    Device.default.synchronize()

    # A JIT's first call is a plain run, which gives the replay check its answers at no cost.
    progress.phase("running it without the JIT")
    plain = jit(**model.as_tensors(synthetic(inputs, REPLAY_SEED)))
    np.savez(expected, *model.as_arrays(plain, next(iter(graph.outputs))).values())
    del plain

    progress.phase("capturing")
    jit(**model.as_tensors(synthetic(inputs, CAPTURE_SEED)))
    Device.default.synchronize()
    saving.save(jit, str(output))

    kernels = compat.kernels(jit.captured)
    if table := SETTINGS.work_groups:
        tuned = work_groups.tuned_count(table, kernels)
        progress.notice(f"{tuned} of {len(kernels)} kernels use a work-group size from the table")
    return Compiled(len(kernels), lowering.count())
