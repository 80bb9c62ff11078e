"""What is in a pickle."""

import contextlib
import io
from typing import Any

from prebuilt.core.errors import PrebuiltError, unknown
from prebuilt.worker import compat, loading
from prebuilt.worker.adreno import work_groups


def describe(path: str) -> dict[str, Any]:
    value = loading.unpickle(path)
    jits = dict(loading.captured_jits(value))
    kernels = compat.kernels(*jits.values())
    return {
        "jits": {place: _describe_jit(captured) for place, captured in jits.items()},
        "value": None if jits else f"{value!r:.4000}",
        "work_groups": work_groups.export(kernels),
    }


def _describe_jit(captured: Any) -> dict[str, Any]:
    from tinygrad import Device, Tensor

    batches = compat.batches(captured)
    kernels = [kernel for batch in batches for kernel in batch]
    result = captured.ret
    results = (
        result.items()
        if isinstance(result, dict)
        else enumerate(result if isinstance(result, tuple | list) else [result])
    )
    outputs = {str(name): tensor for name, tensor in results if isinstance(tensor, Tensor)}
    buffers = [buffer for buffer in compat.buffers(captured) if buffer.device != "NPY"]
    device = next((buffer.device for buffer in buffers), Device.DEFAULT)
    return {
        "device": device,
        "renderer": type(Device[device].renderer).__name__.removesuffix("Renderer"),
        "inputs": {
            str(name): {"shape": shape or None, "dtype": loading.numpy_name(dtype), "device": place}
            for name, (shape, dtype, place) in compat.expected_inputs(captured).items()
        },
        "outputs": {name: {"shape": t.shape, "dtype": loading.numpy_name(t.dtype)} for name, t in outputs.items()},
        "kernels": len(kernels),
        "image_kernels": sum(any(map(compat.is_image, compat.parameters(kernel))) for kernel in kernels),
        "batches": list(map(len, batches)),
        "kernel_names": [kernel.name for kernel in kernels],
        "bytes": _sizes(captured, buffers) | {"code": sum(map(len, {kernel.binary for kernel in kernels}))},
    }


def _sizes(captured: Any, buffers: list[Any]) -> dict[str, int]:
    """Scratch is what the kernels write. Other compilers save it in the pickle; ours does not."""
    saved = sum(buffer.nbytes for buffer in buffers if buffer.is_allocated())
    captured.free_intermediates()
    weights = sum(buffer.nbytes for buffer in buffers if buffer.is_allocated())
    return {
        "weights": weights,
        "scratch": sum(b.nbytes for b in buffers) - weights,
        "scratch_saved": saved - weights,
    }


def disassemble(path: str, kernel: str) -> str:
    """Adreno instructions for an IR3 kernel; for any other, the source that it was compiled from."""
    from tinygrad import Device

    jits = loading.captured_jits(loading.unpickle(path))
    kernels = compat.kernels(*(captured for _, captured in jits))
    if kernel.isdecimal() and int(kernel) >= len(kernels):
        raise PrebuiltError(f"there is no kernel {kernel}; choose from 0 to {len(kernels) - 1}")
    chosen = kernels[int(kernel)] if kernel.isdecimal() else next((k for k in kernels if k.name == kernel), None)
    if chosen is None:
        raise unknown("kernel", kernel, {each.name for each in kernels})
    if "IR3" not in type(Device.default.renderer).__name__:
        return chosen.source
    with contextlib.redirect_stdout(io.StringIO()) as listing:
        Device.default.compiler.disassemble(chosen.binary)
    return listing.getvalue()
