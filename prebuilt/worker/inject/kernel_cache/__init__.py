"""Most of a compile is tinygrad lowering graphs to kernels. This keeps the results, and uses all cores for the rest."""

import functools
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from prebuilt.worker.inject import hooks
from prebuilt.worker.settings import SETTINGS

if TYPE_CHECKING:
    from prebuilt.worker.inject.kernel_cache.entries import Entries
    from prebuilt.worker.inject.kernel_cache.maker import Maker


def install() -> None:
    """Loads nothing more until the process imports tinygrad."""
    hooks.after_import("tinygrad.helpers", _install)


def count() -> int:
    """The kernels that this process has had lowered, rather than found in the cache."""
    return _maker().kernels_lowered


def key_for(device: Any, *parts: str | bytes) -> str | None:
    """For an entry that holds kernels of that device. None if the cache may not be used."""
    from prebuilt.worker.inject.kernel_cache.entries import key_of

    conditions, renderer = _maker().conditions, device.renderer
    state = _maker().identify(
        lambda: conditions.of_process() + conditions.of_renderer(renderer) + conditions.of_compiler(device.compiler)
    )
    return state and key_of(state, *parts)


def kept() -> "Entries":
    return _maker().entries


@functools.cache
def _maker() -> "Maker":
    from prebuilt.worker.inject.kernel_cache.conditions import Conditions
    from prebuilt.worker.inject.kernel_cache.maker import Maker

    return Maker(Conditions(sys.modules["tinygrad.helpers"], SETTINGS.sources), SETTINGS.kernels, SETTINGS.jobs)


def _install(helpers: ModuleType) -> None:
    if not hasattr(helpers, "ContextVar"):
        return
    from prebuilt.worker.inject.kernel_cache import kernels, schedules

    maker = _maker()
    lowering = kernels.Kernels(maker)
    hooks.after_import("tinygrad.device", lowering.hook_compilers)
    hooks.after_import("tinygrad.codegen", lowering.hook_codegen)
    hooks.after_import("tinygrad.engine.realize", lowering.hook_engine)
    hooks.after_import("tinygrad.schedule", functools.partial(schedules.hook, maker))
    hooks.after_every_import(maker.conditions.watch.add)
