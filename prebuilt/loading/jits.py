"""Finds the JITs in an unpickled value."""

import functools
import gc
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from prebuilt.internals import jits


def jit_class() -> Any:
    """The class of JITs. In some tinygrads `TinyJit` is that class, and in others a function that returns one."""
    from tinygrad import TinyJit

    return TinyJit if isinstance(TinyJit, type) else _class_made_by(TinyJit)


@functools.cache
def _class_made_by(maker: Any) -> type:
    return type(maker(lambda: None))


def find(value: object) -> dict[str, Any]:
    """Each JIT by its path in the value, such as `['run'].left`. One with no path gets a number: ` (JIT 2)`."""
    if not hasattr(sys.modules.get("tinygrad"), "TinyJit"):  # unpickling a JIT would have imported tinygrad
        return {}
    found = list(_places(value, "", set()))
    named = {place: jit for place, jit in found if place is not None}
    others = (jit for place, jit in found if place is None)
    return named | {f" (JIT {number})": jit for number, jit in enumerate(others, len(named) + 1)}


def ready_to_run(value: object) -> object:
    for jit in find(value).values():
        jits.compile_absent_binaries(jit)
    return value


def _places(value: Any, place: str | None, visited: set[int]) -> Iterator[tuple[str | None, Any]]:
    if id(value) in visited or isinstance(value, str | bytes | int | float | type | FunctionType | ModuleType):
        return
    visited.add(id(value))
    if isinstance(value, jit_class()):
        yield place, value
    elif jits.is_capture(value):
        yield place, jits.around(jit_class(), value)
    elif not type(value).__module__.startswith("tinygrad."):
        for step, part in _named_parts(value):
            yield from _places(part, None if place is None else place + step, visited)
        for part in gc.get_referents(value):  # in a set, a slot or a method
            yield from _places(part, None, visited)


def _named_parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"[{key!r}]", item) for key, item in items)
    elif isinstance(value, functools.partial):
        yield ".func", value.func
    else:
        yield from ((f".{name}", item) for name, item in getattr(value, "__dict__", {}).items())
