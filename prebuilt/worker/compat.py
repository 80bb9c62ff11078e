"""How the supported versions of tinygrad (0.11 to 0.14) differ in their flags, JITs and kernels.

Forks pin commits between releases, so each difference is found by feature, never by version number.
"""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from prebuilt.errors import PrebuiltError

Size = tuple[int, ...]
_MESA = "runtime/support/compiler_mesa.py"


class Kernel(NamedTuple):
    name: str
    binary: bytes
    source: str
    uops: list[Any]
    groups: tuple[float, ...]
    local_size: Size | None


def respell_flags(package: str) -> None:
    """Before 0.13, DEV named a device alone and another flag chose its renderer. Runs before import."""
    device, _, renderer = os.environ.get("DEV", "").partition(":")
    if not renderer:
        return
    helpers = _source(package, "helpers.py")
    if "class Target" in helpers:
        return
    # 0.11 has no IR3, and 0.12's refuses every Python before 3.14.
    if renderer == "IR3" and ("QCOM_IR3" not in helpers or "(3,14)" in _source(package, _MESA)):
        raise PrebuiltError(f"DEV=QCOM:IR3 needs a tinygrad newer than 0.12, and {package} is not", "update it")
    if f'"{device}_{renderer}"' in helpers:
        os.environ.update({"DEV": device, f"{device}_{renderer}": "1"})
    elif renderer == "LLVM":
        os.environ["DEV"] = "LLVM"


def _source(package: str, name: str) -> str:
    with open(os.path.join(package, name), encoding="utf-8") as file:
        return file.read()


def known_cause(error: Exception) -> str:
    """Plain words for an error that tinygrad reports obscurely."""
    if "defined with type" in str(error):  # tinygrad's code needs opaque pointers, which it first gets from LLVM 16
        return "DEV=CPU:LLVM needs LLVM 16 or later; install it, name its library in LLVM_PATH, or use profile='cpu'"
    return ""


def expected_inputs(captured: Any) -> dict[str | int, tuple[Size, Any, str]]:
    """Shape, dtype and device of each input of a captured JIT. The shape is () where it is flat."""
    described = getattr(captured, "expected_input_info", None) or getattr(captured, "expected_st_vars_dtype_device", ())
    return {
        name: (_view_shape(view), dtype, device)
        for name, (view, _, dtype, device) in zip(captured.expected_names, described, strict=False)
    }


def _view_shape(view: Any) -> Size:
    if not hasattr(view, "op"):
        return tuple(view.shape)
    return tuple(view.marg) if view.op.name == "RESHAPE" else ()


def _linear(captured: Any) -> Any:
    return getattr(captured, "linear", None)  # from 0.13 a graph of UOps; before, a list of ExecItems


def is_finished_kernel(uop: Any) -> bool:
    return bool(uop.op.name == "PROGRAM" and uop.src[-1].op.name == "BINARY")


def kernel_of(program: Any) -> Kernel:
    if hasattr(program, "uops"):
        return Kernel(
            program.function_name,
            getattr(program, "lib", None) or b"",
            program.src,
            program.uops,
            tuple(program.global_size or ()),
            program.local_size and tuple(program.local_size),
        )
    parts, info = {part.op.name: part for part in program.src}, program.arg
    return Kernel(
        info.function_name,
        parts["BINARY"].arg,
        parts["SOURCE"].arg,
        list(parts["LINEAR"].src),
        info.global_size,
        info.local_size,
    )


def batches(captured: Any) -> list[list[Kernel]]:
    """The kernels in order, grouped as they are submitted. Before 0.13 they are batched after loading."""
    if (linear := _linear(captured)) is None:
        runners = [item.prg for item in captured.jit_cache if hasattr(item.prg, "p")]
        return [[kernel_of(r.p)._replace(binary=getattr(r, "lib", None) or r.p.lib)] for r in runners]
    found = []
    for call in linear.src:
        body = call.src[0]
        calls = body.src[0].src if body.arg == "graph" else [call]
        found.append([kernel_of(each.src[0]) for each in calls if each.src[0].op.name == "PROGRAM"])
    return [batch for batch in found if batch]


def kernels(*captures: Any) -> list[Kernel]:
    return [kernel for captured in captures for batch in batches(captured) for kernel in batch]


def load_programs(captured: Any) -> Iterator[tuple[Kernel, Any]]:
    """Hand each kernel to its device's program loader."""
    if (linear := _linear(captured)) is None:
        runners = [item.prg for item in captured.jit_cache if hasattr(item.prg, "p")]
        yield from ((kernel_of(runner.p), runner._prg) for runner in runners)
        return
    from tinygrad.engine.realize import get_runtime

    for call in linear.toposort(gate=lambda uop: uop.op.name != "PROGRAM"):
        if call.op.name == "CALL" and call.src[0].op.name == "PROGRAM":
            yield kernel_of(call.src[0]), get_runtime(call.src[1].device, call.src[0])


def buffers(captured: Any) -> list[Any]:
    """The base buffers that a captured JIT holds, with data or without."""
    if (linear := _linear(captured)) is None:
        found = [buffer for item in captured.jit_cache for buffer in item.bufs if buffer is not None]
    else:
        graph = linear.toposort(gate=lambda uop: uop.op.name != "PROGRAM")
        found = [uop.buffer for uop in graph if uop.op.name == "BUFFER"]
    return list({id(buffer.base): buffer.base for buffer in found}.values())


def copy_in(buffer: Any, data: bytearray | memoryview) -> None:
    """Buffer's own method for this has come and gone."""
    buffer.allocator._copyin(buffer._buf, memoryview(data))


def tensor_with(data: bytearray | memoryview, shape: Size, dtype: Any, device: str | None = None) -> Any:
    """Realised, with no graph to schedule."""
    from tinygrad import Tensor

    tensor = Tensor.empty(*shape, dtype=dtype, device=device)
    copy_in(tensor.uop.base.buffer.ensure_allocated(), data)
    return tensor


def is_image(uop: Any) -> bool:
    """Whether a kernel parameter is a texture: told by its dtype, and from 0.14 by its shape."""
    return hasattr(uop.dtype, "shape") or (hasattr(uop.arg, "slot") and len(uop._shape or ()) == 3)


def parameters(kernel: Kernel) -> list[Any]:
    return [uop for uop in kernel.uops if uop.op.name in ("PARAM", "DEFINE_GLOBAL")]
