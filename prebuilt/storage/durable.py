"""Writes that survive a power cut, and locks that die with their process."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Callable, Iterator

from prebuilt.storage.files import StrPath, replacing


def flush(path: StrPath) -> None:
    """Flush a file's contents, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "darwin":  # on macOS, fsync does not flush the drive's cache
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: StrPath, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
    flush(path)


def replace(path: StrPath, data: bytes) -> None:
    """Replace a file atomically: a reader finds the whole old file or the whole new one."""
    with replacing(path) as partial:
        write(partial, data)
    flush(os.path.dirname(os.path.abspath(path)))


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def locked(folder: StrPath, pause: Callable[[], None] | None = None) -> Iterator[None]:
    """Lock the folder itself, so that no lock file is left behind. Calls `pause` while someone else holds it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        while pause and not try_lock(descriptor):
            pause()
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
