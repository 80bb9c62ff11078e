"""Patterns that span folders, such as `d/**/*.json`. They match whatever any of Python's globs would, or more."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase

_ANY_DEPTH = "**"
_NEVER_ENTERED = (".git", "__pycache__")


def _is_wild(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def split(pattern: str) -> tuple[str, str]:
    """Split a pattern into its leading folder, which has no wildcard, and the rest."""
    folder, rest = os.path.split(pattern.rstrip(os.sep))
    while _is_wild(folder):
        folder, last = os.path.split(folder)
        rest = os.path.join(last, rest)
    return folder, os.path.join(rest, "*") if os.path.basename(rest) == _ANY_DEPTH else rest


def is_recordable(folder: str, rest: str) -> bool:
    """Whether `split` would give these back."""
    is_plain = {"", os.curdir, os.pardir}.isdisjoint(rest.split(os.sep))
    return is_plain and _is_wild(rest) and not (os.sep in rest and _is_wild(folder))


def names(folder: str, pattern: str) -> list[str]:
    """Every name in the folder or, if the pattern spans folders, every path that matches it."""
    if os.sep not in pattern:
        return _inside(folder)
    return sorted(set(_matches(folder, pattern.split(os.sep), frozenset())))


def _inside(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _matches(folder: str, parts: list[str], above: frozenset[str]) -> Iterator[str]:
    """`above` holds the folders that `**` has passed through, so that a link back to one does not loop."""
    part, *rest = parts
    inside = _inside(folder)
    if part == _ANY_DEPTH and rest:
        if (real := os.path.realpath(folder)) in above or (above and "pyvenv.cfg" in inside):
            return
        yield from _matches(folder, rest, above)
        rest, above = parts, above | {real}
    for name in (name for name in inside if fnmatchcase(name, part) and name not in _NEVER_ENTERED):
        if not rest:
            yield name
        elif os.path.isdir(path := os.path.join(folder, name)):
            yield from (os.path.join(name, inner) for inner in _matches(path, rest, above))
