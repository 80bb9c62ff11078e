"""What is in a pickle."""

import contextlib
import io
from pathlib import Path
from typing import Any

from prebuilt.errors import PrebuiltError, unknown
from prebuilt.jobs.tasks.loading import Described, Disassemble, Jit, Sizes, TensorFacts
from prebuilt.loading.unpickling import SeparatingLoader
from prebuilt.worker import compat, work_groups
from prebuilt.worker.check import loading


def describe(request: Path) -> Described:
    value = loading.unpickle(request, SeparatingLoader)
    jits = dict(loading.captured_jits(value))
    kernels = compat.kernels(*jits.values())
    described = {place: _describe_jit(captured) for place, captured in jits.items()}
    return Described(described, None if jits else f"{value!r:.4000}", work_groups.export(kernels))


def _describe_jit(captured: Any) -> Jit:
    import tinygrad

    batches = compat.batches(captured)
    kernels = [kernel for batch in batches for kernel in batch]
    result = captured.ret
    results = (
        result.items()
        if isinstance(result, dict)
        else enumerate(result if isinstance(result, tuple | list) else [result])
    )
    outputs = {str(name): tensor for name, tensor in results if isinstance(tensor, tinygrad.Tensor)}
    buffers = [buffer for buffer in compat.buffers(captured) if buffer.device != "NPY"]
    device = next((buffer.device for buffer in buffers), tinygrad.Device.DEFAULT)
    return Jit(
        device=device,
        renderer=type(tinygrad.Device[device].renderer).__name__.removesuffix("Renderer"),
        inputs={
            str(name): TensorFacts(shape or None, loading.numpy_name(dtype), place)
            for name, (shape, dtype, place) in compat.expected_inputs(captured).items()
        },
        outputs={name: TensorFacts(each.shape, loading.numpy_name(each.dtype)) for name, each in outputs.items()},
        kernels=len(kernels),
        image_kernels=sum(any(map(compat.is_image, compat.parameters(kernel))) for kernel in kernels),
        batches=list(map(len, batches)),
        kernel_names=[kernel.name for kernel in kernels],
        bytes=_sizes(captured, buffers, code=sum(map(len, {kernel.binary for kernel in kernels}))),
    )


def _sizes(captured: Any, buffers: list[Any], code: int) -> Sizes:
    """Scratch is what the kernels write. Other compilers save it in the pickle; ours does not."""
    saved = sum(buffer.nbytes for buffer in buffers if buffer.is_allocated())
    captured.free_intermediates()
    weights = sum(buffer.nbytes for buffer in buffers if buffer.is_allocated())
    return Sizes(weights, sum(buffer.nbytes for buffer in buffers) - weights, saved - weights, code)


def disassemble(request: Disassemble) -> str:
    """Adreno instructions for an IR3 kernel; for any other, the source that it was compiled from."""
    from tinygrad import Device

    path, kernel = request
    jits = loading.captured_jits(loading.unpickle(path))
    kernels = compat.kernels(*(captured for _, captured in jits))
    if kernel.isdecimal() and int(kernel) >= len(kernels):
        raise PrebuiltError(f"there is no kernel {kernel}", f"choose from 0 to {len(kernels) - 1}")
    chosen = kernels[int(kernel)] if kernel.isdecimal() else next((k for k in kernels if k.name == kernel), None)
    if chosen is None:
        raise unknown("kernel", kernel, {each.name for each in kernels})
    if "IR3" not in type(Device.default.renderer).__name__:
        return chosen.source
    with contextlib.redirect_stdout(io.StringIO()) as listing:
        Device.default.compiler.disassemble(chosen.binary)
    return listing.getvalue()
