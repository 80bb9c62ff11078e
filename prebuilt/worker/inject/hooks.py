"""Runs our code as tinygrad's modules are imported, and makes sure that it is the pinned tinygrad."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_after_import: dict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)
_after_every_import: list[Callable[[ModuleType], None]] = []


def after_import(module: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook` with one of tinygrad's modules, before whoever imports it goes on."""
    _after_import[module].append(hook)


def after_every_import(hook: Callable[[ModuleType], None]) -> None:
    """Call `hook` with each of tinygrad's modules, after that module's own hooks."""
    _after_every_import.append(hook)


def pin_tinygrad(package: str) -> None:
    sys.meta_path.insert(0, _PinnedTinygrad(package))


class _PinnedTinygrad:
    """Wins over any other tinygrad on sys.path."""

    def __init__(self, package: str) -> None:
        self.parent = os.path.dirname(package)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "tinygrad":
            return None
        spec = PathFinder.find_spec(name, [self.parent] if name == "tinygrad" else path)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _HookedLoader(name, spec.origin)
        return spec


class _HookedLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for hook in _after_import.get(self.name, ()):
            hook(module)
        for hook in _after_every_import:
            hook(module)
