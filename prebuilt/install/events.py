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
PYTHON = re.compile(r"(.*/)?(python|pypy)[0-9.]*")  # a program that reports for itself


class Kind(enum.StrEnum):
    # The first field of these is a name in the tree, as it was spelled: through links, and with any "..".
    READ = "read"  # then the file's state
    NAMED = "named"  # the same, by a word of the shell, which may as well name an output
    FOUND = "found"  # it is there, and no more was asked
    MISSED = "missed"
    NO_MODULE = "no module"  # where an import would have found one
    LISTED = "listed"  # a folder and a pattern; then the names that `globs.names` gives
    WROTE = "wrote"
    SOUGHT = "sought"  # by an import or a mere word, so its absence decides nothing

    RAN = "ran"  # the working folder, then the arguments of a program
    UNSEEN = "unseen"  # a program or a construct whose reads are not known
    STARTED = "started"  # the arguments of a Python that has our hooks
    UNSET = "unset"  # a variable that was asked for
    TINYGRAD = "tinygrad"  # the folder of one that was imported
    DEVICE = "device"  # one that tinygrad opened, with its renderer; then the one that DEV named


class Event(NamedTuple):
    kind: Kind
    fields: tuple[str, ...]


def append(log: str, kind: Kind, *fields: str) -> None:
    with io.FileIO(log, "ab") as file:  # `open` is gone by the time that Python ends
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
    """Its stamp, and a time that tells whether it is new: a copy may have the original's mtime."""
    return stamp(status), str(status.st_ctime_ns)


def name_under(root: str, path: str) -> str | None:
    """What an absolute path is called from the tree's real root, if it leads into the tree."""
    inside = root.rstrip(os.sep) + os.sep
    if (path + os.sep).startswith(inside):
        return path[len(inside) :] or os.curdir
    if not (os.path.realpath(path) + os.sep).startswith(inside):
        return None
    parts = path.split(os.sep)  # by way of a link to the tree: links further on are the tree's own, and stay
    entries = ((os.path.realpath(os.sep.join(parts[:count])), parts[count:]) for count in range(2, len(parts) + 1))
    return next(
        name_under(root, os.path.join(real, *rest)) for real, rest in entries if (real + os.sep).startswith(inside)
    )
