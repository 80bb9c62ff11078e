"""All that we know of tinygrad's insides, behind names of our own.

Forks pin any commit, so each function here asks whether the thing that it needs is there, and raises Misfit if it is
not. None takes one name's absence to mean a version. The caller then does without, and says so.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from prebuilt.errors import Misfit

# The errors that our code raises when tinygrad's insides are not as it expects.
_SIGNS = (
    *(AssertionError, AttributeError, ImportError, LookupError, NameError, NotImplementedError),
    *(StopIteration, TypeError, ValueError),
)
_homes: dict[str, ModuleType] = {}  # where each name was found, since some are asked for at every node of a graph


@contextlib.contextmanager
def relying(signs: tuple[type[Exception], ...] = _SIGNS) -> Iterator[None]:
    """Turn those errors into Misfit, as a context or a decorator. The cause may go in a record, so it names no path."""
    try:
        yield
    except signs as error:
        if name := getattr(error, "name", None):
            raise lacking(name) from error
        raise Misfit(f"this tinygrad works in a way that we do not know ({type(error).__name__})") from error


def lacking(name: str) -> Misfit:
    return Misfit(f"this tinygrad has no {name} where we look for it")


def modules() -> list[ModuleType]:
    """tinygrad's modules that have been imported."""
    return [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "tinygrad"]


def find(name: str) -> Any:
    """A function or class of tinygrad's, in whichever imported module it lives today; None if none has it."""
    if name not in _homes:
        if not (home := next((module for module in modules() if callable(vars(module).get(name))), None)):
            return None
        _homes[name] = home
    return vars(_homes[name]).get(name)


def require(*names: str) -> Any:
    """The first of these that `find` finds."""
    if found := next(filter(None, map(find, names)), None):
        return found
    raise lacking(" or ".join(names))
