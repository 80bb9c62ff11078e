"""JSON files that people commit, merge and open in editors."""

import collections
import hashlib
import json
import os
import re
from typing import Any

from prebuilt.errors import PrebuiltError, UsageError

Json = dict[str, Any]
# Together these keep the worst document within 400 MB of memory. Small values cost far more than their text.
MAX_BYTES = 16 << 20
MAX_VALUES = 750_000
MAX_DEPTH = 32

RESTORE = "mend it, or restore it from git"


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def digest(value: object) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()


def render(value: object, stop_after: float = float("inf")) -> bytes:
    """One value a line and sorted keys, so that git can merge edits to different parts."""
    text = bytearray()
    # json.dumps would keep every piece in memory.
    for piece in json.JSONEncoder(indent=2, sort_keys=True).iterencode(value):
        text += piece.encode()
        if len(text) > stop_after:
            break
    return bytes(text + b"\n")


def render_readable(value: object, place: object) -> bytes:
    """Render JSON that we can read back. It stops at the size limit, since indentation can make a small value huge."""
    return readable(render(value, stop_after=MAX_BYTES), place)


def readable(data: bytes, place: object) -> bytes:
    """Return `data`, or raise if our own reader would refuse it."""
    try:
        parse(data, place)
    except UsageError as error:
        raise PrebuiltError(f"not written, since it could not be read again: {error.cause}", "put less in it") from None
    return data


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
            data = b"" if too_large else file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}", "check the path and its permissions") from None
    if too_large:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB", f"{RESTORE}")
    return data


def decode(data: bytes, place: object) -> str:
    """UTF-8 or UTF-16, with a byte-order mark or without."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{place} is binary, not text, or its line {line} is not UTF-8", "name a UTF-8 file") from None


def read(path: str | os.PathLike[str]) -> Json:
    return parse(read_bytes(path), path)


def parse(data: bytes, place: object) -> Json:
    if len(data) > MAX_BYTES or sum(map(data.count, b",:[{")) > MAX_VALUES:
        raise UsageError(f"{place} is over the limit of {MAX_BYTES >> 20} MiB or {MAX_VALUES:,} values", RESTORE)
    text = decode(data, place)

    def unique(pairs: list[tuple[str, Any]]) -> Json:
        if len(found := dict(pairs)) < len(pairs):
            ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
            raise UsageError(f"{place}{_lines_of(key, text)}: the key {key!r} appears twice", "keep one")
        return found

    def finite(number: str) -> float:
        if (value := float(number)) - value != 0:
            raise ValueError(f"{number:.40} is not a finite number")
        return value

    try:
        document = json.loads(text, object_pairs_hook=unique, parse_float=finite, parse_constant=finite)
        if sum(map(data.count, b"[{")) > MAX_DEPTH:
            _require_shallow(document)
    except json.JSONDecodeError as error:
        raise _syntax_fault(place, text, error) from None
    except RecursionError:
        raise UsageError(f"{place} nests deeper than the limit of {MAX_DEPTH}", f"{RESTORE}") from None
    except ValueError as error:
        raise UsageError(f"{place}: {error}", f"{RESTORE}") from None
    if not isinstance(document, dict):
        raise UsageError(f"{place}, line 1: expected a JSON object", f"{RESTORE}")
    return document


def _require_shallow(document: object) -> None:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        members = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [member for group in members for member in group if not isinstance(member, str)]
        if not level:
            return
    raise RecursionError


def _lines_of(key: str, text: str) -> str:
    lines = [str(number) for number, line in enumerate(text.splitlines(), 1) if json.dumps(key) in line]
    return f", line {' or '.join(lines[1:5] or lines)}" if lines else ""


def _syntax_fault(place: object, text: str, error: json.JSONDecodeError) -> UsageError:
    if marker := re.search(r"^(<{7}|={7}|>{7})", text, re.MULTILINE):
        line = text.count("\n", 0, marker.start()) + 1
        return UsageError(
            f"{place}, line {line}: a merge conflict marker",
            "for a check file, run prebuilt merge, which keeps records whole; resolve any other by hand",
        )
    if text.startswith("version https://git-lfs"):
        return UsageError(f"{place}, line 1: a Git LFS pointer", "run git lfs pull")
    return UsageError(f"{place}, line {error.lineno}: {error.msg if text.strip() else 'the file is empty'}", RESTORE)


def check_format(document: Json, newest: int, place: object) -> None:
    version = document.get("format")
    if type(version) is not int or version < 1:
        raise UsageError(f"{place}: format must be a positive integer, not {version!r}", f"{RESTORE}")
    if version > newest:
        raise UsageError(f"{place} has format {version}, and this version reads {newest}", "upgrade scons-prebuilt")
