"""CPU twins: each kernel's lowered instructions, compiled for this CPU and run in place of its Adreno code.

A twin is made from what the pickle itself holds, and takes its buffers, textures and launch size from the
command stream. So it checks the saved weights, order and bindings. It says nothing about Mesa's output.
"""

import ctypes
import functools
import re
import struct
from typing import Any

from prebuilt.errors import PrebuiltError
from prebuilt.worker import compat

_DESCRIPTOR_BYTES = 64
_MATH = ("exp2f", "log2f", "sinf")
_SCALARS = {
    "bool": "_Bool",
    "half": "__fp16",
    "uchar": "unsigned char",
    "ushort": "unsigned short",
    "uint": "unsigned int",
    "ulong": "unsigned long",
}
_TYPES = ("float", "half", "char", "uchar", "short", "ushort", "int", "uint", "long", "ulong")
# What the kernels use of OpenCL. Macros, because tinygrad's loader calls the first function that it finds.
_PRELUDE = r"""
#define __global
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define exp2(x) math[0](x)
#define log2(x) math[1](x)
#define sin(x) math[2](x)
#define sqrt(x) __builtin_sqrtf(x)
#define trunc(x) __builtin_truncf(x)
#define __local
#define get_global_id(axis) (group##axis * (int)launch[3 + axis] + item##axis)
#define get_group_id(axis) group##axis
#define get_local_id(axis) item##axis
#define barrier(fence) if (++passed > phase) continue
#define AT(x, y) ((int2){x, y})
typedef struct { char *data; long width, height, pitch, is_half; } image;
#define INSIDE(i, p) ((unsigned long)p.x < i.width && (unsigned long)p.y < i.height)
#define TEXEL(type, i, p) ((type *)(i.data + p.y * i.pitch))[p.x]
#define read_imagef(i, sampler, ...) ({ int2 p = __VA_ARGS__; !INSIDE(i, p) ? (float4){0, 0, 0, 0} : \
  i.is_half ? __builtin_convertvector(TEXEL(half4, i, p), float4) : TEXEL(float4, i, p); })
#define write_imagef(i, ...) ({ struct { int2 p; float4 v; } w = {__VA_ARGS__}; if (INSIDE(i, w.p)) { \
  if (i.is_half) TEXEL(half4, i, w.p) = __builtin_convertvector(w.v, half4); \
  else TEXEL(float4, i, w.p) = w.v; } })
"""


class Gpu:
    def __init__(self) -> None:
        self.loaded: dict[int, tuple[compat.Kernel, Any]] = {}
        self.twins: dict[bytes, Any] = {}

    def register(self, kernel: compat.Kernel, program: Any) -> None:
        self.loaded[int(program.lib_gpu.va_addr)] = kernel, program

    def launch(self, registers: dict[int, int], arguments: int) -> None:
        from tinygrad.runtime.autogen import mesa

        base = mesa.REG_A6XX_SP_CS_CNTL_0 + 4
        kernel, program = self.loaded[registers[base] | registers[base + 1] << 32]
        ranges = [registers[mesa.REG_A6XX_SP_CS_NDRANGE_0 + index] for index in range(6)]
        local = [(ranges[0] >> shift & 0x3FF) + 1 for shift in (2, 12, 22)]
        groups = [total // size for total, size in zip(ranges[1::2], local, strict=True)]
        if local[0] * local[1] * local[2] > program.max_threads:
            raise PrebuiltError(f"{kernel.name}: work group {local} is over its limit, {program.max_threads}")
        if kernel.binary not in self.twins:
            self.twins[kernel.binary] = compat.cpu_function("twin", _source(kernel))
        images = _images(program, arguments, sum(map(compat.is_image, compat.parameters(kernel))))
        self.twins[kernel.binary].fxn(
            ctypes.c_void_p(arguments + program.buf_off),
            (ctypes.c_long * len(images))(*images),
            (ctypes.c_long * 6)(*groups, *local),
            _math(),
        )


def _images(program: Any, arguments: int, count: int) -> list[int]:
    """The fields of `image` for each image parameter, read back from the texture descriptors."""
    from tinygrad.runtime.autogen import mesa

    offsets = {index: program.ibo_off + index * _DESCRIPTOR_BYTES for index in range(program.ibo_cnt)}
    order = getattr(program, "tex_to_image", range(program.tex_cnt))
    for slot in range(program.tex_cnt):
        offsets[program.ibo_cnt + order[slot]] = program.tex_off + slot * _DESCRIPTOR_BYTES
    fields = []
    for index in range(count):
        raw = ctypes.string_at(arguments + offsets[index], 24) if index in offsets else bytes(24)
        form, size, layout, _, address = struct.unpack("<4IQ", raw)
        is_half = form >> 22 & 0xFF == mesa.FMT6_16_16_16_16_FLOAT
        fields += [address, size & 0x7FFF, size >> 15 & 0x7FFF, layout >> 7 & 0x3FFFFF, is_half]
    return fields


@functools.cache
def _math() -> Any:
    library = ctypes.CDLL(None)
    return (ctypes.c_void_p * len(_MATH))(*(ctypes.cast(library[name], ctypes.c_void_p) for name in _MATH))


def _source(kernel: compat.Kernel) -> str:
    """A group's threads run in phases: in phase N each starts afresh, and stops at its barrier number N + 1.

    That repeats some work, which is harmless unless a barrier is inside a loop.
    """
    _, lines, parameters = _renderer()._render(compat.with_pointer_types(kernel.uops))
    barriers = [line for line in lines if line.lstrip().startswith("barrier(")]
    if any(line.startswith("   ") for line in barriers) or any(uop.op.name == "DEFINE_VAR" for uop in kernel.uops):
        raise PrebuiltError(
            f"{kernel.name} has a barrier inside a loop, or a variable size, which a cross build cannot replay",
            "build it on a device",
        )
    shared = [line for line in lines if line.lstrip().startswith(_renderer().smem_align)]
    uops = compat.parameters(kernel)
    bindings, counts = [], {"images": 0, "buffers": 0}
    for uop, (name, _) in zip(uops, parameters, strict=True):
        table = "images" if compat.is_image(uop) else "buffers"
        element = getattr(uop.dtype, "base", uop.dtype).name
        kind = "const image" if table == "images" else f"{element} *"
        bindings.append(f"{kind} {name} = {table}[{counts[table]}];")
        counts[table] += 1
    body = "\n".join(line for line in lines if line not in shared).replace("(int2)(", "AT(")
    body = re.sub(r"\bas_(\w+)\(", r"__builtin_bit_cast(\1, ", body)
    loops = [
        *(f"for (int group{axis} = 0; group{axis} < launch[{axis}]; group{axis}++)" for axis in (2, 1, 0)),
        f"for (int phase = 0; phase <= {len(barriers)}; phase++)",
        *(f"for (int item{axis} = 0; item{axis} < launch[{3 + axis}]; item{axis}++)" for axis in (2, 1, 0)),
    ]
    return "\n".join(
        [
            *(f"typedef {definition} {name};" for name, definition in _SCALARS.items()),
            *(
                f"typedef {name} {name}{lanes} __attribute__((aligned(1), ext_vector_type({lanes})));"
                for name in _TYPES
                for lanes in (2, 3, 4, 8, 16)
            ),
            _PRELUDE,
            "void twin(void **buffers, const image *images, const long *launch, float (**math)(float)) {",
            *bindings,
            *shared,
            *loops,
            "{ int passed = 0;",
            body,
            "}}",
        ]
    )


@functools.cache
def _renderer() -> Any:
    """tinygrad's OpenCL renderer, with C's vector literals and the operations that IR3 adds."""
    from tinygrad.renderer.cstyle import OpenCLRenderer
    from tinygrad.uop.ops import Ops

    renderer = OpenCLRenderer.__new__(OpenCLRenderer)
    renderer.float4_style = ("{", "}")
    renderer.code_for_op = {
        **OpenCLRenderer.code_for_op,
        Ops.FDIV: lambda a, b, _: f"({a}/{b})",
        Ops.MAX: lambda a, b, _: f"({{ __auto_type l = {a}+0; __auto_type r = {b}+0; l > r ? l : r; }})",
    }
    return renderer
