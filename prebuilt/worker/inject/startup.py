"""Sets up each Python process of a job. A check gets only the pinned tinygrad and, on a PC, the Adreno's driver."""

from types import ModuleType

from prebuilt.internals import devices, patching
from prebuilt.worker.inject import file_observer, pin
from prebuilt.worker.settings import SETTINGS


def install() -> None:
    if SETTINGS.compiles:
        pin.scripts()
        file_observer.install()
    if not SETTINGS.tinygrad:
        return
    devices.respell_flags(SETTINGS.tinygrad)
    pin.tinygrad(SETTINGS.tinygrad)
    if SETTINGS.stand_in:
        from prebuilt.workstation.adreno import stand_in

        stand_in.install()
    if SETTINGS.compiles:
        patching.after_import("tinygrad", _enter_tinygrad)
    if SETTINGS.caches_kernels:
        from prebuilt.worker.inject import kernel_cache

        kernel_cache.install()


def _enter_tinygrad(tinygrad: ModuleType) -> None:
    if not hasattr(tinygrad, "TinyJit"):
        return
    from prebuilt.internals import tickets
    from prebuilt.jobs.tasks.misfits import Aid
    from prebuilt.worker.doing_without import if_it_fits
    from prebuilt.worker.inject.jits import watching

    with if_it_fits(Aid.SEPARATE_BUFFERS):
        tickets.install()
    watching.install()
