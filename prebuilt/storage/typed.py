"""From JSON to typed values and back, by their annotations.

A NamedTuple is an object. A field with a default may be absent, and is left out when it has that value. A field
named `others` keeps the keys that no other field takes, so that they survive a rewrite.
"""

import enum
import functools
import os
import re
import types
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Required, TypeVar, Union, get_args, get_origin, is_typeddict

from prebuilt.errors import UsageError
from prebuilt.storage.documents import RESTORE, Json

T = TypeVar("T")
MAX_NUMBER = 1e30
_OTHERS = "others"
_is_hex_digest = re.compile("[0-9a-fA-F]{64}").fullmatch
_Parser = Callable[[Any], Any]


class _Mismatch(Exception):
    def __init__(self, expected: str, value: object) -> None:
        self.expected, self.value = expected, value
        self.path = ""  # where the bad value is; each enclosing parser prepends its key


def _leaf(expected: str, fits: Callable[[Any], object]) -> _Parser:
    def check(value: object) -> object:
        if not fits(value):
            raise _Mismatch(expected, value)
        return value

    return check


def is_file_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", ".", "..") and len(name) < 256 and not set(name) & set("/\\\0\n")


def _is_path_text(value: object) -> bool:
    try:
        return isinstance(value, str) and b"\0" not in os.fsencode(value)
    except UnicodeEncodeError:
        return False


def _digest(value: object) -> str:
    if not isinstance(value, str) or not _is_hex_digest(value):
        raise _Mismatch("a SHA-256 in hex", value)
    return value.lower()


Digest = Annotated[str, _digest]
FileName = Annotated[str, _leaf("a file name without a folder", lambda v: is_file_name(v) and _is_path_text(v))]
Label = Annotated[str, _leaf("a string", lambda v: isinstance(v, str))]  # not a path, so the locale need not encode it

_LEAVES: dict[object, _Parser] = {
    Any: lambda value: value,
    object: lambda value: value,
    str: _leaf("a string that this locale can encode", _is_path_text),
    int: _leaf("an integer", lambda value: type(value) is int),
    float: _leaf("a number within 1e30", lambda value: type(value) in (int, float) and abs(value) <= MAX_NUMBER),
    bool: _leaf("true or false", lambda value: type(value) is bool),
    types.NoneType: _leaf("null", lambda value: value is None),
}


def parse(kind: type[T], value: object, place: object, path: str = "") -> T:
    """Convert JSON to `kind`. An error names the file `place`, and the key whose value is wrong."""
    try:
        parsed: T = _parser(kind)(value)  # type: ignore[arg-type]
    except _Mismatch as fault:
        where = f"{path}{fault.path}".lstrip(".") or "it"
        raise UsageError(f"{place}: {where} must be {fault.expected}, not {fault.value!r:.70}", RESTORE) from None
    return parsed


def to_json(value: object) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_field_defaults"):
        given, defaults = dict(zip(value._fields, value, strict=True)), value._field_defaults  # type: ignore[attr-defined]
        others = given.pop(_OTHERS, {})
        return others | {name: to_json(item) for name, item in given.items() if (name, item) not in defaults.items()}
    if isinstance(value, Mapping):
        return {to_json(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, enum.Enum | os.PathLike):
        return str(value)
    return value


@functools.cache
def _parser(kind: Any) -> _Parser:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in _LEAVES:
        return _LEAVES[kind]
    if origin is Annotated:
        return arguments[1]  # type: ignore[no-any-return]
    if origin is Required:
        return _parser(arguments[0])
    if origin in (Union, types.UnionType):
        return functools.partial(_either, arguments)
    if origin in (list, tuple):
        return functools.partial(_sequence, origin, _parser(arguments[0]))
    if origin in (dict, Mapping):
        return functools.partial(_table, *map(_parser, arguments))
    if is_typeddict(kind):
        return lambda value: _fields(kind, value, kind.__required_keys__, keep_unknown=True)
    if issubclass(kind, tuple):
        return functools.partial(_named_tuple, kind)
    return functools.partial(_from_text, kind)


def _either(kinds: tuple[Any, ...], value: object) -> object:
    if value is None and types.NoneType in kinds:
        return None
    faults = []
    for kind in kinds:
        try:
            return _parser(kind)(value)
        except _Mismatch as fault:
            faults.append(fault)
    if faults[0].path:  # the value matched the union's first type, and the fault is deeper inside
        raise faults[0]
    raise _Mismatch(" or ".join(fault.expected for fault in faults), value)


def _sequence(container: type, item: _Parser, value: object) -> object:
    if not isinstance(value, list | tuple):
        raise _Mismatch("a list", value)
    parsed: list[object] = []
    try:
        for each in value:
            parsed.append(item(each))
    except _Mismatch as fault:
        fault.path = f"[{len(parsed)}]{fault.path}"
        raise
    return container(parsed)


def _table(key: _Parser, item: _Parser, value: object) -> object:
    parsed = {}
    for name, each in _object(value).items():
        try:
            parsed[key(name)] = item(each)
        except _Mismatch as fault:
            fault.path = f"[{name!r:.70}]{fault.path}"
            raise
    return parsed


def _fields(kind: Any, value: object, required: frozenset[str], keep_unknown: bool) -> Json:
    given = _object(value)
    parsed = dict(given) if keep_unknown else {}
    for name, annotation in kind.__annotations__.items():
        if name in given or name in required:
            try:
                parsed[name] = _parser(annotation)(given.get(name))
            except _Mismatch as fault:
                fault.path = f".{name}{fault.path}"
                raise
    return parsed


def _named_tuple(kind: Any, value: object) -> object:
    fields = _fields(kind, value, frozenset(kind._fields).difference(kind._field_defaults), keep_unknown=False)
    if _OTHERS in kind._fields:
        fields[_OTHERS] = {name: item for name, item in _object(value).items() if name not in fields}
    return kind(**fields)


def _from_text(kind: Any, value: object) -> object:
    """Convert a string to a path, or to a member of an enum."""
    try:
        return kind(_LEAVES[str](value))
    except ValueError:
        raise _Mismatch(f"one of {', '.join(kind)} (or it needs a newer scons-prebuilt)", value) from None


def _object(value: object) -> Json:
    if not isinstance(value, dict):
        raise _Mismatch("an object", value)
    return value
