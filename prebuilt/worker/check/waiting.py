"""For a task that starts beside the compile whose work it needs, so as to be ready when that ends."""

import os
import time
from pathlib import Path

from prebuilt.protocol import READY
from prebuilt.worker.settings import SETTINGS


def until_needed() -> None:
    """Returns at once in a task that was not started ahead."""
    if SETTINGS.go:
        Path(SETTINGS.go + READY).touch()
        for_file(Path(SETTINGS.go))


def for_file(path: Path) -> None:
    while not path.exists():
        time.sleep(0.005)


def open_unless_gpu() -> None:
    """For a check that starts beside the compile, to be ready when that ends. A GPU may admit one process at a time."""
    from tinygrad import Device

    if SETTINGS.stand_in or os.environ.get("DEV", "").startswith("CPU"):
        _ = Device.default.renderer  # it loads a compiler's library
        Device.default.synchronize()
