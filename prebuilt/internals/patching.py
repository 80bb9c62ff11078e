"""Patches tinygrad, and undoes the patches. All our changes to it go through here."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

from prebuilt import internals

_INHERITED = object()
_after_import: dict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)
EVERY_MODULE = "*"


def after_import(module: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook` with one of tinygrad's modules, before whoever imports it goes on."""
    if module in sys.modules:
        hook(sys.modules[module])
    _after_import[module].append(hook)


def run_hooks(module: ModuleType) -> None:
    """Run the hooks for a module. Our loader of tinygrad's modules calls this."""
    for hook in (*_after_import[module.__name__], *_after_import[EVERY_MODULE]):
        hook(module)


class Patches:
    """A set of patches, which last until `restore` or the end of a `with` block."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def set(self, owner: Any, name: str, value: object) -> None:
        before = vars(owner).get(name, _INHERITED)
        setattr(owner, name, value)
        self._undo.append(lambda: delattr(owner, name) if before is _INHERITED else setattr(owner, name, before))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is called with the original, and then the arguments."""
        self.set(owner, name, wrapped(getattr(owner, name), wrapper))

    def replace_everywhere(self, original: object, replacement: object) -> None:
        """Replace an object in every module of tinygrad that has imported it."""
        _rebind(original, replacement)
        self._undo.append(lambda: _rebind(replacement, original))

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


def wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call


def _rebind(old: object, new: object) -> None:
    for module in internals.modules():
        vars(module).update({name: new for name, value in vars(module).items() if value is old})
