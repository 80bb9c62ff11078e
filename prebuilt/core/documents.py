"""JSON files that people commit, merge and open in editors."""

import codecs
import json
import os
import re
from typing import Any

from prebuilt.core.errors import UsageError

Json = dict[str, Any]
MAX_BYTES = 64 << 20
MAX_DEPTH = 32
MAX_NUMBER = 1e30
RESTORE = "mend it, or restore it from git"
_HEX = frozenset("0123456789abcdef")


def is_digest(value: object) -> bool:
    return isinstance(value, str) and len(value) == 64 and _HEX.issuperset(value)


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def render(value: object) -> bytes:
    """One value a line and sorted keys, so that git can merge edits to different parts."""
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
            data = b"" if too_large else file.read()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; check the path and its permissions") from None
    if too_large:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB; {RESTORE}")
    return data


def decode(data: bytes, place: object) -> str:
    """UTF-8 or UTF-16, with a byte-order mark or without."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(0, 0, 2), "utf-8")
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and 0 in data:
            raise UsageError(f"{place} is binary, not text; name another file, or restore this one") from None
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{place}, line {line}: not {encoding.upper()} text; save it as UTF-8") from None


def read(path: str | os.PathLike[str]) -> Json:
    return parse(read_bytes(path), path)


def parse(data: bytes, place: object) -> Json:
    text = decode(data, place)

    def unique(pairs: list[tuple[str, Any]]) -> Json:
        if len(found := dict(pairs)) < len(pairs):
            seen: set[str] = set()
            key = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
            raise UsageError(f"{place}{_lines_of(key, text)}: the key {key!r} appears twice; keep one")
        return found

    def finite(number: str) -> float:
        if (value := float(number)) - value != 0:
            raise ValueError(f"{number:.40} is not a finite number")
        return value

    try:
        document = json.loads(text, object_pairs_hook=unique, parse_float=finite, parse_constant=finite)
        _normalise(document, MAX_DEPTH)
    except json.JSONDecodeError as error:
        raise UsageError(f"{place}, {_syntax_fault(text, error)}") from None
    except RecursionError:
        raise UsageError(f"{place} nests deeper than the limit of {MAX_DEPTH}; {RESTORE}") from None
    except ValueError as error:
        raise UsageError(f"{place}: {error}; {RESTORE}") from None
    if not isinstance(document, dict):
        raise UsageError(f"{place}, line 1: expected a JSON object; {RESTORE}")
    return document


def _normalise(value: Any, depth: int) -> None:
    """Bound the nesting, and lower the case of digests."""
    if depth < 0:
        raise RecursionError
    if type(value) is dict and _holds_lower_case_text(value):
        return  # the usual case, with hundreds of digests
    if type(value) is dict:
        for key, item in value.items():
            if type(item) is not str:
                _normalise(item, depth - 1)
            elif len(item) == 64 and not item.islower() and is_digest(item.lower()):
                value[key] = item.lower()
    elif type(value) is list:
        for item in value:
            if type(item) in (dict, list):
                _normalise(item, depth - 1)


def _holds_lower_case_text(table: Json) -> bool:
    return set(map(type, table.values())) <= {str} and (joined := "".join(table.values())) == joined.lower()


def _lines_of(key: str, text: str) -> str:
    lines = [str(number) for number, line in enumerate(text.splitlines(), 1) if json.dumps(key) in line]
    return f", line {' or '.join(lines[1:5] or lines)}" if lines else ""


def _syntax_fault(text: str, error: json.JSONDecodeError) -> str:
    if marker := re.search(r"^(<{7}|={7}|>{7})", text, re.MULTILINE):
        line = text.count("\n", 0, marker.start()) + 1
        return f"line {line}: a merge conflict marker; resolve the conflict, keeping whole entries"
    if text.startswith("version https://git-lfs"):
        return "line 1: a Git LFS pointer; run git lfs pull"
    return f"line {error.lineno}: {error.msg if text.strip() else 'the file is empty'}; {RESTORE}"


def check_format(document: Json, newest: int, place: object) -> None:
    version = document.get("format")
    if type(version) is not int or version < 1:
        raise UsageError(f"{place}: format must be a positive integer, not {version!r}; {RESTORE}")
    if version > newest:
        raise UsageError(f"{place} has format {version}, and this version reads {newest}; upgrade scons-prebuilt")


class Digest:
    """In a shape: a SHA-256 in hex."""


class FileName:
    """In a shape: a name that cannot lead out of its folder."""


class Label:
    """In a shape: text that never becomes a path, so that any locale can take it."""


class Number:
    """In a shape: an int or a float."""


def is_file_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", ".", "..") and len(name) < 256 and not set(name) & set("/\\\0\n")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value and (value.isascii() or _encodes(value))


def _encodes(text: str) -> bool:
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return False
    return True


_LEAVES: dict[object, tuple[str, Any]] = {
    Digest: ("a SHA-256 in hex", is_digest),
    FileName: ("a file name without a folder", lambda value: is_file_name(value) and _is_text(value)),
    Number: ("a number within 1e30", lambda value: type(value) in (int, float) and abs(value) <= MAX_NUMBER),
    Label: ("a string", lambda value: isinstance(value, str)),
    str: ("a string that this locale can encode", _is_text),
    int: ("an integer", lambda value: type(value) is int),
    bool: ("true or false", lambda value: type(value) is bool),
    None: ("null", lambda value: value is None),
}


def check_shape(value: Any, shape: Any, place: object, path: str = "") -> None:
    """Raise unless `value` has the shape, naming where it differs.

    A shape is a leaf above; `[item]`; `{leaf: value}` for a table; `{"key": value, "optional?": value}`,
    which allows unknown keys; or a tuple of leaves, any of which will do.
    """

    def refuse(expected: str) -> UsageError:
        return UsageError(f"{place}: {path or 'it'} must be {expected}, not {value!r:.70}; {RESTORE}")

    if isinstance(shape, list):
        if type(value) is not list:
            raise refuse("a list")
        for index, item in enumerate(value):
            check_shape(item, shape[0], place, f"{path}[{index}]")
    elif not isinstance(shape, dict):
        leaves = [_LEAVES[leaf] for leaf in (shape if isinstance(shape, tuple) else (shape,))]
        if not any(fits(value) for _, fits in leaves):
            raise refuse(" or ".join(words for words, _ in leaves))
    elif type(value) is not dict:
        raise refuse("an object")
    else:
        for key, inner in shape.items():
            if not isinstance(key, str):
                _check_table(value, key, inner, place, path)
            elif (name := key.rstrip("?")) in value or name == key:
                check_shape(value.get(name), inner, place, f"{path}.{name}".lstrip("."))


def _check_table(table: Json, key: Any, inner: Any, place: object, path: str) -> None:
    if inner is Digest and key is str and _are_plain_digests(table):
        return  # the usual case, with hundreds of entries
    for name, item in table.items():
        check_shape(name, key, place, f"a key of {path}")
        check_shape(item, inner, place, f"{path}[{name!r}]")


def _are_plain_digests(table: Json) -> bool:
    if not set(map(type, table.values())) <= {str} or not set(map(len, table.values())) <= {64}:
        return False
    joined = "".join(table.values())
    return _is_text("".join(table)) and joined.isascii() and not joined.encode().translate(None, b"0123456789abcdef")
