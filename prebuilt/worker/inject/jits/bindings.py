"""Remembers a function's closure and globals at one moment, since a script that makes JITs in a loop rebinds them."""

import dis
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from prebuilt.worker.check.calls import Unrepeatable

_UNBOUND = object()


class _Name(NamedTuple):
    home: CellType | dict[str, Any]
    name: str

    def get(self) -> Any:
        if isinstance(self.home, dict):
            return self.home.get(self.name, _UNBOUND)
        return _UNBOUND if self.home == CellType() else self.home.cell_contents

    def set(self, value: Any) -> None:
        if isinstance(self.home, dict):
            self.home[self.name] = value
        else:
            self.home.cell_contents = value


class Bindings:
    """Holds its objects weakly until `keep`, since a tensor that outlives its name can change a pickle's bytes."""

    def __init__(self, function: Any) -> None:
        found = ((name, name.get()) for name in _free_names(function, set()))
        self._values = [(name, _weakly(value)) for name, value in found if value is not _UNBOUND]
        self._kept: list[Any] = []

    def keep(self) -> None:
        self._kept = [value() for _, value in self._values]

    def have_changed(self) -> bool:
        return any(name.get() is not value() for name, value in self._values)

    def restore(self) -> None:
        if any(isinstance(value, weakref.ref) and value() is None for _, value in self._values):
            raise Unrepeatable("the script dropped an object that its function uses, before saving it")
        for name, value in self._values:
            name.set(value())


def _weakly(value: Any) -> Callable[[], Any]:
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value


def _free_names(function: Any, seen: set[int]) -> Iterator[_Name]:
    """The function's free names, and those of the functions of its module that it refers to."""
    function = getattr(function, "func", None) or getattr(function, "__func__", function)  # a partial, or a method
    if not isinstance(function, FunctionType) or id(function) in seen:
        return
    seen.add(id(function))
    names = [_Name(cell, "") for cell in function.__closure__ or ()]
    names += [_Name(function.__globals__, name) for name in _global_names(function.__code__)]
    for name in names:
        yield name
        if isinstance(value := name.get(), FunctionType) and value.__globals__ is function.__globals__:
            yield from _free_names(value, seen)


def _global_names(code: CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    return own.union(*map(_global_names, filter(inspect.iscode, code.co_consts)))
