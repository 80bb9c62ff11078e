"""The user's local caches. An entry that has vanished or is corrupt counts as a miss."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from prebuilt import machine
from prebuilt.errors import UsageError
from prebuilt.storage import clock, files

# Each area's part of the size limit.
SHARES = {
    "store": 0.35,
    "replaced": 0.2,
    "received": 0.2,
    "kernels": 0.19,
    "bytecode": 0.02,
    "logs": 0.02,
    "stat": 0.01,
    "aihub": 0.01,
}


class Entry(NamedTuple):
    used: int  # the time of its last use
    size: int
    path: str


def usual_folder() -> str:
    if chosen := os.environ.get("PREBUILT_CACHE"):
        return os.path.abspath(chosen)
    if machine.is_device():
        return "/data/scons-prebuilt"  # a device's home folder is small, and is lost at a reboot
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "scons-prebuilt")


def folder() -> str:
    """The cache folder. If another user owns the usual one, as after `sudo scons`, use one beside it."""
    usual = usual_folder()
    with contextlib.suppress(OSError):
        if os.stat(usual).st_uid != os.getuid():
            return f"{usual}-{os.getuid()}"
    return usual


def writable_folder() -> str:
    """The cache folder, or else a temporary one: a compile needs a place for its log even with no home folder."""
    import tempfile

    for path in (folder(), os.path.join(tempfile.gettempdir(), f"scons-prebuilt-{os.getuid()}")):
        with contextlib.suppress(OSError):
            os.makedirs(path, mode=0o700, exist_ok=True)
            if is_private(path) and os.access(path, os.W_OK):
                return path
    raise UsageError(f"the cache {folder()} cannot be written, or is not yours alone", "set PREBUILT_CACHE")


def is_private(path: str) -> bool:
    """Whether we own the folder and it is not world-writable. It holds code, and digests that decide reuse."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o002


def read_entry(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            checksum, data = file.read(32), file.read()
    except OSError:
        return None
    if hashlib.sha256(data).digest() != checksum:
        return None
    mark_used(path)
    return data


def write_entry(path: str, data: bytes) -> None:
    """Write an entry, and ignore a failure: without the cache we are only slower."""
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with files.replacing(path, racing=True) as partial, open(partial, "wb") as file:
            file.write(hashlib.sha256(data).digest() + data)


def mark_used(path: str | os.PathLike[str]) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def limit() -> int:
    text = os.environ.get("PREBUILT_CACHE_MB", "1024" if machine.is_device() else "4096")
    if not text.isdecimal():
        raise UsageError(f"PREBUILT_CACHE_MB is {text!r}", "set it to a whole number of MiB")
    return int(text) << 20


def contents(area: str) -> list[Entry]:
    """Oldest first."""
    found = []
    for parent, _, names in os.walk(area):
        for name in names:
            with contextlib.suppress(OSError):
                status = os.lstat(path := os.path.join(parent, name))
                found.append(Entry(status.st_mtime_ns, status.st_size, path))
    return sorted(found, key=lambda entry: clock.by_age(entry.used))


@contextlib.contextmanager
def kept_within_limit() -> Iterator[None]:
    """Trim the cache after the block. Files that this process has used are kept, since a message may name them."""
    total, root = limit(), writable_folder()
    unused = _first_seen(root)
    yield
    with contextlib.suppress(OSError):
        disk = os.statvfs(root)  # the disk may be smaller than the limit: a device's /tmp holds 150 MB
        evict(root, min(total, disk.f_blocks * disk.f_frsize // 2 or total), unused)


@functools.cache
def _first_seen(root: str) -> frozenset[Entry]:
    return frozenset(entry for area in SHARES for entry in contents(os.path.join(root, area)))


def evict(root: str, total: int, only: Collection[Entry] | None = None) -> int:
    """Delete the least recently used files of each area until it fits. Returns the bytes freed."""
    freed = 0
    for area, share in SHARES.items():
        entries = contents(os.path.join(root, area))
        excess = sum(entry.size for entry in entries) - total * share
        for entry in entries:
            if excess > 0 and (only is None or entry in only):
                with contextlib.suppress(OSError):
                    os.unlink(entry.path)
                    excess, freed = excess - entry.size, freed + entry.size
    return freed
