"""The replay check: in a fresh process, does the saved pickle compute what the model does?"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from tinygrad.device import Buffer

from prebuilt.core.errors import PrebuiltError
from prebuilt.inputs import onnx
from prebuilt.qualify.rows import Arrays
from prebuilt.qualify.sources import synthetic
from prebuilt.worker import loading, model, progress, saving
from prebuilt.worker.compiler import REPLAY_SEED
from prebuilt.worker.kernel_cache import Lowering
from prebuilt.worker.runner import Runner

_NAN = 0xFF  # in every byte, NaN as float16 and as float32


def replay(
    source: str,
    output: str,
    metadata: str,
    expected: str | None,
    input_shapes: dict[str, list[int]],
    all_outputs: bool,
) -> None:
    Lowering()
    progress.phase("replay check")
    graph = onnx.read(source)
    first_output = next(iter(graph.outputs))
    jit = loading.unpickle(output)
    if getattr(jit, "captured", None) is None:
        raise PrebuiltError("it does not hold a captured TinyJit; check the compile script")
    dtypes = {name: value.dtype for name, value in graph.inputs.items()}
    loading.check_inputs(jit.captured, loading.read_metadata(metadata), dtypes)
    loading.check_launches(jit.captured)

    function = functools.cache(lambda: model.function_of(source, all_outputs))

    def plain(arrays: Arrays) -> Arrays:
        return model.as_arrays(function()(**model.as_tensors(arrays)), first_output)

    inputs = onnx.as_called(graph.inputs, input_shapes)
    arrays = synthetic(inputs, REPLAY_SEED)
    run = Runner(jit, first_output)
    actual = _with_poisoned_scratch(lambda: run(arrays))
    wanted = list((np.load(expected) if expected else plain(arrays)).values())
    half = os.environ.get("FLOAT16", "0") != "0" or graph.has_float16
    tolerance = 2e-2 if half and not expected else 1e-3  # another compiler may fuse, and so round, otherwise
    _compare(actual, wanted, tolerance)
    _check_buffers(run.result)

    other = synthetic(inputs, REPLAY_SEED + 1)
    ignored = []
    for name in inputs:
        changed = arrays | {name: _different(arrays[name], other[name])}
        if _equal(run(changed), actual):
            if not _equal(plain(changed), plain(arrays)):
                raise PrebuiltError(f"it ignores its input {name}, which the model uses; {_CURE}")
            ignored.append(name)
    if len(ignored) == len(inputs):
        raise PrebuiltError("its output is the same whatever the inputs; check the model's export")
    if ignored:
        progress.notice(f"the model's output did not respond to {', '.join(ignored)}")
    _compare(run(arrays), wanted, tolerance)  # nothing may linger from earlier calls


_CURE = "try other flags or another tinygrad"


def _with_poisoned_scratch(call: Callable[[], Arrays]) -> Arrays:
    """Scratch memory is not saved. Filling it with NaN shows that no result depended on it."""
    allocate = Buffer.allocate

    def poisoned(buffer: Any, opaque: Any = None, *args: Any, **kwargs: Any) -> Any:
        allocate(buffer, opaque, *args, **kwargs)
        if opaque is None and buffer._base is None and buffer.device not in ("NPY", "PYTHON"):
            saving.fill(buffer, _NAN)
        return buffer

    Buffer.allocate = poisoned
    try:
        return call()
    finally:
        Buffer.allocate = allocate


def _different(array: Any, candidate: Any) -> Any:
    return np.asarray(array == 0, dtype=array.dtype) if np.array_equal(array, candidate) else candidate


def _equal(left: Arrays, right: Arrays) -> bool:
    return all(np.array_equal(left[name], right[name]) for name in left)


def _compare(actual: Arrays, wanted: list[Any], tolerance: float) -> None:
    if len(actual) != len(wanted):
        raise PrebuiltError(f"it returns {len(actual)} outputs, expected {len(wanted)}; {_CURE}")
    for (name, values), reference in zip(actual.items(), wanted, strict=True):
        if values.dtype != np.float32 or values.shape != reference.shape:
            raise PrebuiltError(
                f"its output {name} is {values.dtype} {values.shape}, expected float32 {reference.shape}; "
                "check the compile script"
            )
        if not np.isfinite(values).all():
            raise PrebuiltError(
                f"its output {name} holds NaN or infinity; check the weights, and try FLOAT16=0 if it is set"
            )
        size = np.abs(reference.astype(np.float64))
        error = np.abs(values - reference)
        if not (error <= tolerance * (size + np.sqrt(np.mean(size**2)))).all():
            raise PrebuiltError(
                f"its output {name} is up to {error.max():.3g} away from the un-JITted model's; {_CURE}"
            )


def _check_buffers(result: Any) -> None:
    for tensor in result.values() if isinstance(result, dict) else [result]:
        size = tensor.contiguous().realize().uop.base.buffer.size
        if size != tensor.numel():
            raise PrebuiltError(
                f"its output has {tensor.numel()} values in a buffer of {size}, and openpilot reads "
                "the whole buffer; make the compile script return a contiguous tensor"
            )
