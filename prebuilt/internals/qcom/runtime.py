"""Puts another driver and another compiler under tinygrad's QCOM runtime, as its modules are imported."""

import ctypes
import functools
import importlib
import os
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from prebuilt import internals
from prebuilt.errors import Misfit
from prebuilt.internals import patching, relying

Compile = Callable[[str], bytes]


def prepare(compile_source: Compile) -> None:
    """Call this before tinygrad is imported. `compile_source` replaces Qualcomm's compiler."""
    patching.after_import("tinygrad.renderer.cstyle", functools.partial(_replace_qualcomm_compiler, compile_source))
    patching.after_import("tinygrad.runtime.support.compiler_mesa", _make_binaries_repeatable)
    patching.after_import("tinygrad.helpers", _batch_as_on_linux)
    for module in ("tinygrad.dtype", "tinygrad.codegen.late.coalesce"):
        patching.after_import(module, _lay_out_images_as_on_linux)


@relying()
def modules() -> tuple[Any, Any]:
    """The runtime's module, and the one that launches kernels. Raises unless Python submits the GPU's commands."""
    runtime = importlib.import_module("tinygrad.runtime.ops_qcom")
    submit = getattr(getattr(runtime, "QCOMComputeQueue", None), "_submit", None)
    if not submit or "IOCTL_KGSL_GPU_COMMAND" not in submit.__code__.co_names:
        raise Misfit("this tinygrad does not submit the GPU's commands from Python")
    _ = runtime.FileIOInterface, runtime.kgsl.struct_kgsl_devinfo, runtime.kgsl.struct_kgsl_command_object
    return runtime, importlib.import_module("tinygrad.engine.realize")


def replace_driver(runtime: Any, file: Any, ioctls: Mapping[str, Callable[..., Any]], compile_source: Compile) -> Any:
    """Replace the driver's device file and ioctls. Returns the module of the driver's structures."""
    runtime.FileIOInterface = file
    for name, answer in ioctls.items():
        setattr(runtime.kgsl, f"IOCTL_KGSL_{name}", lambda _, answer=answer, **fields: answer(**fields))
    # The real one is ARM code, and there is no GPU to flush for.
    runtime.dcache_flush = lambda: SimpleNamespace(fxn=lambda *_: None)
    if hasattr(runtime, "QCOMCompiler"):
        runtime.QCOMCompiler = lambda *_: _compiler(compile_source)
    return runtime.kgsl


@relying()
def linked(elf: bytes) -> bytes:
    """An object file as code that runs at any address."""
    return bytes(importlib.import_module("tinygrad.runtime.support.elf").jit_loader(elf))


@relying()
def capture_class() -> Any:
    """A JIT calls one of these to run what it has captured."""
    return internals.require("CapturedJit")


def _compiler(compile_source: Compile) -> Any:
    compiler = internals.require("Compiler")()
    compiler.compile = compile_source
    return compiler


def _replace_qualcomm_compiler(compile_source: Compile, cstyle: Any) -> None:
    def initialise(self: Any, target: Any) -> None:
        self.target, self.compiler = target, _compiler(compile_source)

    if hasattr(cstyle, "QCOMCLRenderer"):
        cstyle.QCOMCLRenderer.__init__ = initialise


@relying()
def _batch_as_on_linux(helpers: Any) -> None:
    """On an Intel Mac a JIT does not batch its kernels, unless told to."""
    if "JIT" not in os.environ:
        helpers.JIT.value = 1


def _lay_out_images_as_on_linux(module: Any) -> None:
    """On a Mac, tinygrad pads an image's rows for the Mac's own GPU."""
    module.OSX = False


def _make_binaries_repeatable(compiler_mesa: Any) -> None:
    """Zero the stale pointers in the two Mesa structs that start an IR3 binary. They differ on every run."""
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
    for name, kind, *_ in getattr(struct, "_real_fields_", None) or struct._fields_:
        if issubclass(kind, ctypes._Pointer | ctypes.c_void_p | ctypes.c_char_p):
            setattr(struct, name, kind())
        elif issubclass(kind, ctypes.Structure):
            _clear_pointers(getattr(struct, name))
