"""For a task that starts beside the compile whose work it needs, so as to be ready when that ends."""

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
