"""Looks for JITs in outputs, also in compressed ones, which no check can load."""

import importlib
from typing import BinaryIO

from prebuilt.internals.jits import NAMES_IN_A_PICKLE
from prebuilt.storage import files, pickles

# By how a file starts, the standard module that opens it. A device's Python may lack one.
_STREAMS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma", b"\x5d\0\0": "lzma"}
_ZIP, _ZSTANDARD, _LZ4 = b"PK\3\4", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18"
_DEEPEST = 4


def holds_jit(path: files.StrPath) -> bool:
    with files.open_joined(path) as file:
        return pickles.mentions(file, *NAMES_IN_A_PICKLE)


def hides_jit(path: files.StrPath) -> bool:
    """Whether it is compressed or an archive, and either holds a JIT or cannot be opened to see."""
    with files.open_joined(path) as file:
        try:
            return _is_within(file, _DEEPEST)
        except Exception:  # each module has errors of its own
            return True


def _is_within(file: BinaryIO, depth: int) -> bool:
    def holds(inner: BinaryIO) -> bool:
        with inner:
            return not depth or _is_within(inner, depth - 1) or pickles.mentions(inner, *NAMES_IN_A_PICKLE)

    # A container's length prefix could look like a magic number.
    start = file.read(8) if pickles.opcodes_length(file) is None else b""
    file.seek(0)
    if start.startswith(_ZIP):
        archive = importlib.import_module("zipfile").ZipFile(file)
        return any(holds(archive.open(member)) for member in archive.infolist())
    if module := next((name for mark, name in _STREAMS.items() if start.startswith(mark)), None):
        return holds(importlib.import_module(module).open(file))
    return start.startswith((_ZSTANDARD, _LZ4))
