"""Puts the observer into a script's process. tinygrad and numpy are imported only when the script has need of them."""

from __future__ import annotations

import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from prebuilt.protocol import JIT_CALLED, JIT_NOTES
from prebuilt.worker.inject import hooks
from prebuilt.worker.settings import SETTINGS

if TYPE_CHECKING:
    from prebuilt.worker.inject.jits.observer import Observer


def install() -> None:
    if SETTINGS.scratch and os.path.isdir(os.path.join(SETTINGS.scratch, JIT_NOTES)):
        hooks.after_import("tinygrad.engine.jit", _observe)


def _observe(module: ModuleType) -> None:
    if not hasattr(module, "CapturedJit"):
        return
    from prebuilt.worker.inject.jits.observer import Observer

    observer = Observer(Path(SETTINGS.scratch, JIT_NOTES, JIT_CALLED).touch, _finish)
    observer.watch_jits()
    for name in ("tinygrad.nn.onnx", "tinygrad.frontend.onnx"):
        hooks.after_import(name, observer.watch_models)


def _finish(observer: Observer) -> None:
    from prebuilt.jobs.tasks.jits import CONSULTING, RERUN
    from prebuilt.worker.inject.jits import references, runners

    folder = Path(SETTINGS.scratch, JIT_NOTES)
    references.write_notes(observer, folder)
    if (folder / CONSULTING).exists():
        runners.probe(observer, folder)
    if (folder / RERUN).exists():
        runners.measure(observer, folder / RERUN)
