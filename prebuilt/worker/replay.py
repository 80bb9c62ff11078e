"""The replay check: in a fresh process, does the saved pickle compute what the model does?"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from tinygrad.device import Buffer, Device

from prebuilt.errors import PrebuiltError
from prebuilt.qualify.rows import Arrays
from prebuilt.qualify.sources import synthetic
from prebuilt.scan import onnx
from prebuilt.tasks.compiling import Model
from prebuilt.worker import loading, model, progress, saving
from prebuilt.worker.compiler import REPLAY_SEED
from prebuilt.worker.runner import Runner

_NAN = 0xFF  # in every byte, NaN as float16 and as float32


def get_ready() -> None:
    if os.environ.get("DEV", "").startswith("CPU"):  # a GPU may admit one process at a time
        Device.default.synchronize()


def replay(request: Model) -> None:
    source, output, metadata, input_shapes, all_outputs, expected = request
    progress.phase("replay check")
    graph = onnx.read(source)
    first_output = next(iter(graph.outputs))
    jit = loading.unpickle(output)
    if getattr(jit, "captured", None) is None:
        raise PrebuiltError("it does not hold a captured TinyJit", "check the compile script")
    dtypes = {name: value.dtype for name, value in graph.inputs.items()}
    loading.check_inputs(jit.captured, loading.read_metadata(metadata), dtypes)
    loading.check_launches(jit.captured)

    def plain(arrays: Arrays) -> Arrays:
        return model.as_arrays(model.function_of(str(source), all_outputs)(**model.as_tensors(arrays)), first_output)

    inputs = onnx.as_called(graph.inputs, input_shapes)
    checked, other = synthetic(inputs, REPLAY_SEED), synthetic(inputs, REPLAY_SEED + 1)
    arrays = {name: _different(checked[name], other[name]) for name in inputs}
    run = Runner(jit, first_output)
    run.feed(arrays)
    with _new_buffers() as scratch:
        _require_finite(actual := run.step())

    # Each input in turn takes its checked value, so the last call is compared, with all the others behind it.
    ignored = []
    for name in inputs:
        before, previous, arrays = arrays, actual, arrays | {name: checked[name]}
        for buffer in filter(Buffer.is_allocated, scratch):
            saving.fill(buffer, _NAN)  # scratch is not saved, so no result may depend on it
        _require_finite(actual := run(arrays))
        if _equal(actual, previous):
            if not _equal(plain(arrays), plain(before)):
                raise PrebuiltError(f"it ignores its input {name}, which the model uses", f"{_CURE}")
            ignored.append(name)
    wanted = list((np.load(expected) if expected else plain(checked)).values())
    half = os.environ.get("FLOAT16", "0") != "0" or graph.has_float16
    _compare(actual, wanted, 2e-2 if half and not expected else 1e-3)  # another compiler may round otherwise
    _check_buffers(run.result)
    if len(ignored) == len(inputs):
        raise PrebuiltError("its output is the same whatever the inputs", "check the model's export")
    if ignored:
        progress.notice(f"the model's output did not respond to {', '.join(ignored)}")


_CURE = "try other flags or another tinygrad"


@contextlib.contextmanager
def _new_buffers() -> Iterator[list[Any]]:
    """Collects the device memory that is allocated meanwhile: for a model's first call, its scratch."""
    allocate, found = Buffer.allocate, []

    def noting(buffer: Any, opaque: Any = None, *args: Any, **kwargs: Any) -> Any:
        if opaque is None and buffer._base is None and buffer.device not in ("NPY", "PYTHON"):
            found.append(buffer)
        return allocate(buffer, opaque, *args, **kwargs)

    Buffer.allocate = noting
    try:
        yield found
    finally:
        Buffer.allocate = allocate


def _different(array: Any, candidate: Any) -> Any:
    return np.asarray(array == 0, dtype=array.dtype) if np.array_equal(array, candidate) else candidate


def _equal(left: Arrays, right: Arrays) -> bool:
    return all(np.array_equal(left[name], right[name]) for name in left)


def _require_finite(actual: Arrays) -> None:
    for name, values in actual.items():
        if not np.isfinite(values).all():
            raise PrebuiltError(
                f"its output {name} holds NaN or infinity", "check the weights, and try FLOAT16=0 if it is set"
            )


def _compare(actual: Arrays, wanted: list[Any], tolerance: float) -> None:
    if len(actual) != len(wanted):
        raise PrebuiltError(f"it returns {len(actual)} outputs, expected {len(wanted)}", f"{_CURE}")
    for (name, values), reference in zip(actual.items(), wanted, strict=True):
        if values.dtype != np.float32 or values.shape != reference.shape:
            raise PrebuiltError(
                f"its output {name} is {values.dtype} {values.shape}, expected float32 {reference.shape}",
                "check the compile script",
            )
        size = np.abs(reference.astype(np.float64))
        error = np.abs(values - reference)
        if not (error <= tolerance * (size + np.sqrt(np.mean(size**2)))).all():
            raise PrebuiltError(
                f"its output {name} is up to {error.max():.3g} away from the un-JITted model's", f"{_CURE}"
            )


def _check_buffers(result: Any) -> None:
    for tensor in result.values() if isinstance(result, dict) else [result]:
        size = tensor.contiguous().realize().uop.base.buffer.size
        if size != tensor.numel():
            raise PrebuiltError(
                f"its output has {tensor.numel()} values in a buffer of {size}, and openpilot reads the whole buffer",
                "make the compile script return a contiguous tensor",
            )
