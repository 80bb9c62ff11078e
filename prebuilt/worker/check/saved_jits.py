"""Finds the JITs in a pickle."""

import functools
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prebuilt.errors import PrebuiltError
from prebuilt.records.built import Place
from prebuilt.worker.check import loading


def classes() -> tuple[Any, Any]:
    """Of a JIT and of its capture. From 0.14 the name TinyJit is a function's."""
    module = importlib.import_module("tinygrad.engine.jit")
    return getattr(module, "_TinyJit", module.TinyJit), module.CapturedJit


def jits_in(path: Path) -> dict[Place, Any]:
    """Those that are made as it loads, but lie nowhere in sight, count too."""
    jit_class, made = classes()[0], []
    initialise = jit_class.__init__

    def noting(jit: Any, *args: Any, **kwargs: Any) -> None:
        initialise(jit, *args, **kwargs)
        made.append(jit)

    jit_class.__init__ = noting
    try:
        value = loading.unpickle(path)
    finally:
        jit_class.__init__ = initialise
    placed = {Place(path.name, within): jit for within, jit in _places(value, "", set())}
    hidden = [jit for jit in made if not any(jit is each for each in placed.values())]
    return placed | {Place(path.name, f" (JIT {n})"): jit for n, jit in enumerate(hidden, len(placed) + 1)}


def at(place: Place, jits: dict[Place, Any]) -> Any:
    if place not in jits:
        raise PrebuiltError(f"it has no JIT at {place}, as the candidate has", "use a latency budget instead")
    return jits[place]


def _places(value: Any, place: str, visited: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in visited:
        return
    visited.add(id(value))
    jit_class, capture_class = classes()
    if isinstance(value, jit_class):
        yield place, value
    elif isinstance(value, capture_class):
        yield place, jit_class(None, value)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places(item, f"{place}[{key!r}]", visited)
    elif isinstance(value, functools.partial):
        yield from _places(value.func, f"{place}.func", visited)
    elif not callable(value) and not type(value).__module__.startswith("tinygrad."):
        for name, item in getattr(value, "__dict__", {}).items():
            yield from _places(item, f"{place}.{name}", visited)
