"""OpenCL source for a kernel of Mesa's, which holds only the lowered instructions."""

import functools
from typing import Any

from prebuilt.internals import kernels, relying


@relying()
def opencl_of(kernel: kernels.Kernel) -> str:
    return str(_renderer().render(_with_pointer_types(kernel.uops)))


@functools.cache
def _renderer() -> Any:
    """tinygrad's OpenCL renderer, with the operations that IR3 adds."""
    from tinygrad.renderer.cstyle import OpenCLRenderer
    from tinygrad.uop.ops import Ops

    renderer = OpenCLRenderer.__new__(OpenCLRenderer)
    renderer.code_for_op = {
        **OpenCLRenderer.code_for_op,
        Ops.FDIV: lambda a, b, _: f"({a}/{b})",
        Ops.MAX: lambda a, b, _: f"max({a},{b})",
    }
    return renderer


def _with_pointer_types(uops: list[Any]) -> list[Any]:
    """Restore the pointer types and casts that C needs, and that lowering for IR3 drops, if this tinygrad has them."""
    from tinygrad import dtype

    if not hasattr(dtype, "PtrDType"):
        return uops
    typed: dict[Any, Any] = {}
    lines = []
    for uop in uops:
        line = uop.replace(src=tuple(typed.get(source, source) for source in uop.src))
        if line.op.name == "INDEX":
            line = line.replace(dtype=line.src[0].dtype)
        elif line.op.name in ("LOAD", "STORE") and line.src[0].op.name == "INDEX":
            index, value = line.src[0], line if line.op.name == "LOAD" else line.src[1]
            if value.dtype.count > 1 and not kernels.is_image(index):
                lines.append(index.cast(value.dtype.ptr(index.dtype.size, index.dtype.addrspace)))
                line = line.replace(src=(lines[-1], *line.src[1:]))
        lines.append(typed.setdefault(uop, line))
    return list(dict.fromkeys(lines))
