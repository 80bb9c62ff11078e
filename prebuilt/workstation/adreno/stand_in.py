"""Puts the stand-in driver under tinygrad as its modules are imported."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pickle
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from prebuilt.jobs.tasks import adreno
from prebuilt.records.built import RanOn
from prebuilt.worker import progress, work_groups
from prebuilt.worker.inject import hooks
from prebuilt.worker.settings import SETTINGS
from prebuilt.workstation.adreno import placeholders, programs
from prebuilt.workstation.adreno.donors import Donors

if TYPE_CHECKING:
    from prebuilt.workstation.adreno.gpu import Gpu


def install() -> None:
    hooks.after_import("tinygrad.runtime.ops_qcom", _replace_driver)
    hooks.after_import("tinygrad.engine.realize", _follow_programs)
    hooks.after_import("tinygrad.renderer.cstyle", _replace_qualcomm_compiler)
    hooks.after_import("tinygrad.runtime.support.compiler_mesa", _make_binaries_repeatable)
    hooks.after_import("tinygrad.helpers", _batch_as_on_linux)
    for module in ("tinygrad.dtype", "tinygrad.codegen.late.coalesce"):
        hooks.after_import(module, _lay_out_images_as_on_linux)


@functools.cache
def gpu() -> Gpu:
    """Imported late: the processes that only lower kernels never need it."""
    from prebuilt.loading import toolchain
    from prebuilt.workstation.adreno.gpu import Gpu

    return Gpu(toolchain.mesa_library(), _tell)


def ran_on() -> tuple[RanOn, tuple[str, ...]]:
    """Where this process has run its kernels, and the names of those that ran as twins."""
    return adreno.summary(gpu().runs)


@contextlib.contextmanager
def not_emulating_captures() -> Iterator[None]:
    """For a compiler that keeps no result of its capturing call. The kernels that prepare weights still run."""
    from tinygrad import Device

    from prebuilt.worker.check import saved_jits

    _, capture_class = saved_jits.classes()
    call = capture_class.__call__

    def idly(*arguments: Any) -> Any:
        Device.default.synchronize()
        gpu().is_idle = True
        try:
            result = call(*arguments)
            Device.default.synchronize()
        finally:
            gpu().is_idle = False
        return result

    capture_class.__call__ = idly
    try:
        yield
    finally:
        capture_class.__call__ = call


def _tell(run: adreno.KernelRun) -> None:
    """The console hears of each twin once in a job."""
    if run.how is adreno.How.TWIN and run not in adreno.noted(SETTINGS.scratch):
        progress.notice(f"{run.kernel} runs as a CPU twin: {run.why}")
    adreno.note(SETTINGS.scratch, run)


def _replace_driver(ops_qcom: Any) -> None:
    from prebuilt.workstation.adreno.driver import Driver

    Driver(gpu()).replace(ops_qcom)
    if hasattr(ops_qcom, "QCOMCompiler"):  # before 0.13
        ops_qcom.QCOMCompiler = _placeholder_compiler


def _follow_programs(realize: Any) -> None:
    kernels = []
    if os.path.exists(path := os.path.join(SETTINGS.scratch, adreno.DONORS)):
        with open(path, "rb") as file:
            kernels = pickle.load(file)
    choose = work_groups.chooser(SETTINGS.work_groups)
    programs.install(realize, lambda kernel, program: gpu().register(kernel, program), choose, Donors(kernels))


def _placeholder_compiler(*_: Any) -> Any:
    """In place of Qualcomm's, which exists on the device alone."""
    from tinygrad.device import Compiler

    compiler = Compiler()
    compiler.compile = placeholders.for_source
    return compiler


def _replace_qualcomm_compiler(cstyle: Any) -> None:
    def initialise(self: Any, target: Any) -> None:
        self.target, self.compiler = target, _placeholder_compiler()

    if hasattr(cstyle, "QCOMCLRenderer"):
        cstyle.QCOMCLRenderer.__init__ = initialise


def _batch_as_on_linux(helpers: Any) -> None:
    """On an Intel Mac a JIT does not batch its kernels, unless told to."""
    if "JIT" not in os.environ:
        helpers.JIT.value = 1


def _lay_out_images_as_on_linux(module: Any) -> None:
    """Where the host is a Mac, tinygrad pads an image's rows for the Mac's own GPU."""
    module.OSX = False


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
    for name, kind, *_ in getattr(struct, "_real_fields_", None) or struct._fields_:
        if issubclass(kind, ctypes._Pointer | ctypes.c_void_p | ctypes.c_char_p):
            setattr(struct, name, kind())
        elif issubclass(kind, ctypes.Structure):
            _clear_pointers(getattr(struct, name))
