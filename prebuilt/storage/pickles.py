"""Pickle files, plain or out-of-band. All but `load` read opcodes only, and so run nothing.

Out-of-band: a little-endian int64 length, protocol-5 opcodes, then (length, buffer) pairs to the end.
"""

import os
from collections.abc import Iterator
from typing import BinaryIO

from prebuilt import machine
from prebuilt.errors import PrebuiltError
from prebuilt.storage import files

_WORDS = {name.encode() for name in (*machine.DEVICES, "IR3")}
_LENGTH_BYTES = {-2: 1, -3: 4, -4: 4, -5: 8}  # by pickletools' TAKEN_FROM_ARGUMENT codes
_STOP, _NEXT_BUFFER = b".", b"\x97"
_MAX_LINE = 1 << 16


class BrokenPickle(PrebuiltError):
    pass


def _opcodes_length(file: BinaryIO) -> int | None:
    """The length that an out-of-band pickle starts with. Leaves `file` at the first opcode."""
    start = file.read(10)
    if start[8:] == b"\x80\x05" and start[6:8] == b"\0\0":
        file.seek(8)
        return int.from_bytes(start[:8], "little")
    file.seek(0)
    return None


def _buffer_spans(file: BinaryIO, at: int) -> Iterator[tuple[int, int]]:
    end = file.seek(0, os.SEEK_END)
    while at != end:
        file.seek(min(at, end))
        length = int.from_bytes(file.read(8), "little")
        if at + 8 + length > end:
            raise BrokenPickle(f"it is cut short: it has {end} bytes, and a buffer ends at {at + 8 + length}")
        yield at + 8, length
        at += 8 + length


def survey(file: BinaryIO) -> str:
    """The target that a whole pickle names, if any, found in constant memory. Raises BrokenPickle."""
    import pickletools

    sizes = {op.code.encode("latin-1"): op.arg.n if op.arg else 0 for op in pickletools.opcodes}
    end = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = _opcodes_length(file)
    first = file.tell()
    words, buffers, read = set(), 0, file.read
    while (opcode := read(1)) != _STOP:
        size = sizes.get(opcode)
        if size is None:
            raise BrokenPickle(f"byte {file.tell() - 1} is no opcode" if opcode else "it is cut short")
        if size == 0:
            buffers += opcode == _NEXT_BUFFER
        elif size > 0:
            read(size)
        elif size == pickletools.UP_TO_NEWLINE:
            for _ in range(2 if opcode in b"ci" else 1):  # GLOBAL and INST: a module, then a name
                file.readline(_MAX_LINE)
        elif (count := int.from_bytes(read(_LENGTH_BYTES[size]), "little")) > 5:
            file.seek(min(count, end), os.SEEK_CUR)
        elif (word := read(count)) in _WORDS:
            words.add(word.decode())
    stop = file.tell()
    if stop - first < 2 or stop != (end if length is None else 8 + length):
        raise BrokenPickle(f"its opcodes stop at byte {stop} of {end}")
    if (present := sum(1 for _ in _buffer_spans(file, stop))) != buffers:
        raise BrokenPickle(f"it has {present} out-of-band buffers, and needs {buffers}")
    device = next((name for name in machine.DEVICES if name in words), "")
    if device == "QCOM" and "IR3" in words:
        return machine.IR3
    return "CPU" if device == "LLVM" else device


def target_of(paths: list[str]) -> str:
    """The device that a pickle names; empty for none, and for what is not a whole pickle."""
    try:
        with files.open_parts(paths) as file:
            return survey(file)
    except BrokenPickle:
        return ""


def load(file: BinaryIO) -> object:
    """Runs the pickle's code. For the worker and the runtime loader only."""
    import pickle

    length = _opcodes_length(file)
    if length is None:
        return pickle.load(file)
    spans = list(_buffer_spans(file, 8 + length))
    file.seek(8)
    opcodes = file.read(length)

    def buffers() -> Iterator[pickle.PickleBuffer]:
        for start, size in spans:
            file.seek(start)
            file.readinto(buffer := bytearray(size))  # type: ignore[attr-defined]
            yield pickle.PickleBuffer(buffer)

    return pickle.loads(opcodes, buffers=buffers())
