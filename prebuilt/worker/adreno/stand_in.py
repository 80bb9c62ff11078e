"""Hooks that put the stand-in driver under tinygrad as its modules are imported."""

import ctypes
from typing import Any

from prebuilt.worker import compat, hooks
from prebuilt.worker.adreno import twins, work_groups
from prebuilt.worker.adreno.driver import Driver
from prebuilt.worker.settings import SETTINGS


def install() -> None:
    gpu = twins.Gpu()

    def runtime(ops_qcom: Any) -> None:
        Driver(gpu.launch).replace(ops_qcom)
        compat.drop_qualcomm_compiler(ops_qcom)

    def engine(realize: Any) -> None:
        compat.on_program_load(realize, gpu.register)
        compat.choose_local_sizes(realize, work_groups.chooser(SETTINGS.work_groups))

    hooks.after_import("tinygrad.runtime.ops_qcom", runtime)
    hooks.after_import("tinygrad.engine.realize", engine)
    hooks.after_import("tinygrad.runtime.support.compiler_mesa", _make_binaries_repeatable)


def _make_binaries_repeatable(compiler_mesa: Any) -> None:
    """An IR3 binary starts with two of Mesa's structs, whose dead pointers differ on every run."""
    if not hasattr(compiler_mesa, "IR3Compiler"):
        return
    compile_shader = compiler_mesa.IR3Compiler.compile

    def compile(self: Any, source: str) -> bytes:
        variant, constants, immediates, code = self.unpack_lib(compile_shader(self, source))
        _clear_pointers(variant)
        _clear_pointers(constants)
        return bytes(variant) + bytes(constants) + bytes(immediates) + bytes(code)

    compiler_mesa.IR3Compiler.compile = compile


def _clear_pointers(struct: Any) -> None:
    for name, kind in compat.struct_fields(struct):
        if issubclass(kind, ctypes._Pointer | ctypes.c_void_p | ctypes.c_char_p):
            setattr(struct, name, kind())
        elif issubclass(kind, ctypes.Structure):
            _clear_pointers(getattr(struct, name))
