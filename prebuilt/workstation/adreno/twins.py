"""CPU twins: a kernel's source, compiled for this CPU and run in place of its Adreno code.

A twin is made from what the pickle itself holds, and takes its buffers, textures and launch size from the
command stream. So it checks the saved weights, order and bindings. It says nothing about the machine code.
"""

import ctypes
import functools
import re
from pathlib import Path
from typing import Any

from prebuilt.worker import compat
from prebuilt.workstation.adreno import native, opencl
from prebuilt.workstation.adreno.launch import Image, Launch
from prebuilt.workstation.adreno.opencl import Passed

_MATH = ("exp2", "log2", "sin")  # for doubles: hosts differ in the last bit, which rounding to a float drops
_IMAGES = (Passed.TEXTURE, Passed.IMAGE)


class NoTwin(Exception):
    pass


class Twin:
    def __init__(self, kernel: compat.Kernel, program: Any) -> None:
        """`program` is tinygrad's QCOMProgram, which knows where the arguments are put."""
        source = _source_of(kernel)
        text = _as_c(source, _argument_offsets(source, program))
        self.function = native.function_of(text)
        self.image_count = sum(parameter.passed in _IMAGES for parameter in source.parameters)
        # Mesa numbers the textures in the order of their first use, and drops those with none.
        self.texture_order = getattr(program, "tex_to_image", range(self.image_count))

    def run(self, launch: Launch) -> None:
        bound = dict(enumerate(launch.images))
        bound |= {len(launch.images) + self.texture_order[slot]: image for slot, image in enumerate(launch.textures)}
        images = [bound.get(index, Image()) for index in range(self.image_count)]
        fields = [n for image in images for n in (image.address, image.width, image.height, image.pitch, image.is_half)]
        self.function(
            ctypes.c_void_p(launch.constants_address),
            (ctypes.c_long * len(fields))(*fields),
            (ctypes.c_int * 3)(*launch.total),
            (ctypes.c_int * 3)(*launch.group_size),
            (ctypes.c_void_p * len(_MATH))(*map(native.library_function, _MATH)),
        )


def _argument_offsets(source: opencl.KernelSource, program: Any) -> list[int]:
    """Among the constants, for each parameter that is not an image."""
    if hasattr(program, "buf_offs"):
        return list(program.buf_offs)
    if hasattr(program, "buf_info"):  # before 0.12
        return [argument.offset for argument in program.buf_info if not argument.type]
    offsets, end = [], program.buf_off  # Mesa's: one after another, each aligned to its size
    for parameter in source.parameters:
        if parameter.passed not in _IMAGES:
            size = 8 if parameter.passed == Passed.POINTER or "long" in parameter.type else 4
            offsets.append(end + -end % size)
            end = offsets[-1] + size
    return offsets


def _as_c(source: opencl.KernelSource, offsets: list[int]) -> str:
    """A group's threads run in phases: in phase N each starts afresh, and stops at its barrier number N + 1.

    That repeats some work, which is harmless unless a barrier is inside a loop.
    """
    barriers = [line for line in source.lines if line.lstrip().startswith("barrier(")]
    if any(line.startswith("   ") for line in barriers):
        raise NoTwin("a CPU twin cannot run a barrier inside a loop")
    shared = [line for line in source.lines if re.match(r"\s*__attribute__.* __local ", line)]
    body = "\n".join(line for line in source.lines if line not in shared and "sampler_t" not in line)
    body = re.sub(r"\((\w+?(?:2|3|4|8|16))\)\(", r"VECTOR(\1, ", body)
    body = re.sub(r"\bas_(\w+)\(", r"__builtin_bit_cast(\1, ", body)
    images = [parameter for parameter in source.parameters if parameter.passed in _IMAGES]
    others = [parameter for parameter in source.parameters if parameter.passed not in _IMAGES]
    return "\n".join(
        [
            Path(__file__).with_name("twin.h").read_text(encoding="utf-8"),
            "void twin(char *constants, image *images, int *total, int *size, double (**math)(double)) {",
            *(f"const image {image.name} = images[{index}];" for index, image in enumerate(images)),
            *(f"{p.type} {p.name} = *({p.type} *)(constants + {at});" for p, at in zip(others, offsets, strict=True)),
            *shared,
            f"EACH_GROUP for (int phase = 0; phase <= {len(barriers)}; phase++) EACH_ITEM {{",
            "int passed = 0;",
            body,
            "}}",
        ]
    )


def _source_of(kernel: compat.Kernel) -> opencl.KernelSource:
    """A device's kernel holds its source. Mesa's holds the lowered instructions, from which tinygrad writes one."""
    if opencl.is_opencl(kernel.source):
        return opencl.parse(kernel.source)
    return opencl.parse(_renderer().render(_with_pointer_types(kernel.uops)))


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
    """Before 0.14, C needs the pointer types and casts that lowering for IR3 leaves out."""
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
            if value.dtype.count > 1 and not compat.is_image(index):
                lines.append(index.cast(value.dtype.ptr(index.dtype.size, index.dtype.addrspace)))
                line = line.replace(src=(lines[-1], *line.src[1:]))
        lines.append(typed.setdefault(uop, line))
    return list(dict.fromkeys(lines))
