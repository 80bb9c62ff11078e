"""Machine code as instructions. Mesa decodes it, and this reads what Mesa prints."""

import ctypes
import functools
import re
import struct
import threading
from typing import NamedTuple

INSTRUCTION_BYTES = 8
_LINE = re.compile(r"(?P<flags>(?:\(\w+\) ?)*)(?P<name>[\w.]+) ?(?P<operands>.*)")
# These order the pipeline, and change no result.
_SCHEDULING = re.compile(r"sy|ss|jp|ul|nop\d")
_mesa_lock = threading.Lock()


class Unknown(Exception):
    """Something whose meaning the emulator does not know, and will not guess."""


class Instruction(NamedTuple):
    place: int
    text: str
    name: str  # empty where Mesa could not decode it
    flags: frozenset[str]
    repeats: int
    operands: tuple[str, ...]
    low_word: int  # a mov's immediate, which Mesa prints rounded

    def __str__(self) -> str:
        return f"instruction {self.place}, `{self.text}`"


class _Options(ctypes.Structure):
    """Mesa's isa_decode_options. Its other fields stay zero."""

    _fields_ = (("gpu_id", ctypes.c_uint32), ("show_errors", ctypes.c_bool), ("rest", ctypes.c_uint64 * 32))


def read(code: bytes, mesa: str) -> list[Instruction]:
    lines = _disassemble(code, mesa).splitlines()
    words = [low for low, _ in struct.iter_unpack("<II", code)]
    if len(lines) != len(words):
        raise Unknown(f"Mesa printed {len(lines)} lines for its {len(words)} instructions")
    return [_parse(place, line.strip(), words[place]) for place, line in enumerate(lines)]


def _parse(place: int, text: str, low_word: int) -> Instruction:
    parts = _LINE.fullmatch(text)
    if not parts or ";" in text or ":" in text:  # Mesa's complaints
        return Instruction(place, text, "", frozenset(), 1, (), low_word)
    flags = {flag for flag in re.findall(r"\w+", parts["flags"]) if not _SCHEDULING.fullmatch(flag)}
    repeats = {flag for flag in flags if flag.startswith("rpt")}
    operands = tuple(parts["operands"].split(", ")) if parts["operands"] else ()
    count = 1 + sum(int(flag.removeprefix("rpt")) for flag in repeats)
    return Instruction(place, text, parts["name"], frozenset(flags - repeats), count, operands, low_word)


def _disassemble(code: bytes, mesa: str) -> str:
    libc = _library(None)
    libc.open_memstream.restype = ctypes.c_void_p
    text, size = ctypes.c_void_p(), ctypes.c_size_t()
    stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
    with _mesa_lock:
        _library(mesa).ir3_isa_disasm(code, len(code), stream, ctypes.byref(_Options(630, True)))
    libc.fclose(stream)
    printed = ctypes.string_at(text, size.value).decode(errors="replace")
    libc.free(text)
    return printed


_library = functools.cache(ctypes.CDLL)
