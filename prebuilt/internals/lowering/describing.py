"""Text that stands for an object of tinygrad's in a key, and is the same in every process."""

import dataclasses
import enum
import functools
import itertools
import os
import sys
from types import FunctionType, MethodType, ModuleType
from typing import Any

_SCALARS = (type(None), bool, int, float, str, bytes)
_DEEPEST = 40


class Foreign(Exception):
    """The value is, or holds, code that is not tinygrad's. No key can describe that, since code can read anything."""


def describe(value: Any, depth: int = 0) -> str:
    if type(value) in _SCALARS:
        return repr(value)
    if depth > _DEEPEST:
        raise Foreign

    def each(parts: Any) -> list[str]:
        return [describe(part, depth + 1) for part in parts]

    if type(value) in (tuple, list):
        return f"[{','.join(each(value))}]"
    if type(value) in (set, frozenset):
        return f"{{{','.join(sorted(each(value)))}}}"
    if type(value) is dict:
        return f"{{{','.join(each(value.items()))}}}"
    if type(value) is itertools.repeat:
        return f"repeat{each([next(value)])}"
    if isinstance(value, FunctionType) and is_from("tinygrad", value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return f"{value.__module__}:{value.__code__.co_firstlineno}{each([value.__defaults__, *cells])}"
    if not is_from("tinygrad", value):
        raise Foreign
    if isinstance(value, type):
        return value.__qualname__
    kind = type(value).__qualname__
    if isinstance(value, enum.Enum | int | float):
        return f"{kind}({value!r})"
    if kind == "PatternMatcher":
        return f"{kind}{each(value.patterns)}"
    if dataclasses.is_dataclass(value):
        return f"{kind}{each(getattr(value, field.name) for field in dataclasses.fields(value))}"
    if kind in ("UPat", "UPatAny"):
        names = [name for name in (*value.__slots__, *vars(value)) if name != "location"]
        return f"{kind}{each(getattr(value, name) for name in names)}"
    raise Foreign


def is_from(package: str, value: Any) -> bool:
    """Whether that package wrote the function, the class, or the object's class.

    A function is placed by its file, because `functools.wraps` copies the name of the module.
    """
    if isinstance(value, functools.partial):
        return is_from(package, value.func)
    if isinstance(value, MethodType | staticmethod | classmethod):
        return is_from(package, value.__func__)
    if isinstance(value, property):
        return is_from(package, value.fget)
    if isinstance(value, FunctionType):
        return value.__code__.co_filename.startswith(sys.modules[package].__path__[0] + os.sep)
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] == package
    return (value if isinstance(value, type) else type(value)).__module__.partition(".")[0] == package
