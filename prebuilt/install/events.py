"""The log in which every process of a compile reports what it touches.

An event is its kind and its fields, each ended by a NUL, then a mark. A shell's printf can write that, and one
append keeps it whole among those of other processes.
"""

import enum
import io
import os
import re
from typing import NamedTuple

LOG = "events"  # in the stage
END = "\x1e"
PYTHON = re.compile(r"(.*/)?(python|pypy)[0-9.]*")  # programs that log their own reads, through our hooks


class Kind(enum.StrEnum):
    # In this group the first field is a path in the tree, as it was spelled: links and ".." are not resolved.
    READ = "read"  # then the file's state
    NAMED = "named"  # like READ, but only a word in a shell command, so it may be an output
    FOUND = "found"  # only its existence was checked
    MISSED = "missed"
    NO_MODULE = "no module"  # a path where an import looked for a module, and found none
    LISTED = "listed"  # a folder and a pattern; then the names that `globs.names` gives
    WROTE = "wrote"
    SOUGHT = "sought"  # a path that an import or a shell word may have meant; its absence is not recorded

    RAN = "ran"  # the working folder, then the arguments of a program
    UNSEEN = "unseen"  # a program or a construct whose reads are not known
    STARTED = "started"  # the arguments of a Python that has our hooks
    UNSET = "unset"  # an environment variable that was read, and is not set
    TINYGRAD = "tinygrad"  # the folder that tinygrad was imported from
    DEVICE = "device"  # a device that tinygrad opened, with its renderer; then the device that DEV named


class Event(NamedTuple):
    kind: Kind
    fields: tuple[str, ...]


def append(log: str, kind: Kind, *fields: str) -> None:
    with io.FileIO(log, "ab") as file:  # the builtin `open` may be gone during Python's shutdown
        file.write(os.fsencode("\0".join([kind, *fields, END, ""])))


def read(log: str | os.PathLike[str]) -> list[Event]:
    try:
        with open(log, "rb") as file:
            *whole, _ = os.fsdecode(file.read()).split(f"\0{END}\0")
    except FileNotFoundError:
        return []
    entries = (text.split("\0") for text in whole)
    return [Event(Kind(kind), tuple(fields)) for kind, *fields in entries if kind in Kind.__members__.values()]


def stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def state(status: os.stat_result) -> tuple[str, str]:
    """A file's stamp and ctime. The ctime shows whether it is new, since a copy may keep the original's mtime."""
    return stamp(status), str(status.st_ctime_ns)


def name_under(root: str, path: str) -> str | None:
    """An absolute path's name relative to the tree's real root, or None if it is outside the tree."""
    inside = root.rstrip(os.sep) + os.sep
    if (path + os.sep).startswith(inside):
        return path[len(inside) :] or os.curdir
    if not (os.path.realpath(path) + os.sep).startswith(inside):
        return None
    parts = path.split(os.sep)  # it enters the tree through a link: resolve that one, and keep any inside the tree
    entries = ((os.path.realpath(os.sep.join(parts[:count])), parts[count:]) for count in range(2, len(parts) + 1))
    return next(
        name_under(root, os.path.join(real, *rest)) for real, rest in entries if (real + os.sep).startswith(inside)
    )
