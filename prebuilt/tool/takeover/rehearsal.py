"""Tries a rule's Python steps on stand-in files, to see whether a record can stand for what they do.

A function cannot be in a key: its bytecode differs between Pythons, and it may read anything. Two kinds need not be.
One only splits a file into chunks. The other only writes some text, which then is the recipe.
"""

import os
import tempfile
import types
from pathlib import Path
from typing import Any

from prebuilt.errors import PrebuiltError
from prebuilt.storage import files
from prebuilt.tool.scons import Environment, Node
from prebuilt.tool.takeover.sandbox import Sandbox

_SAMPLE = bytes(range(256)) * 4
_LONGEST_TEXT = 1 << 14


class Rehearsal:
    """Runs the steps on stand-in files. A method raises, with the reason, if they do more than it expects."""

    def __init__(self, sandbox: Sandbox, env: Environment, steps: list[Any], targets: list[Node]) -> None:
        self.sandbox, self.env, self.steps, self.targets = sandbox, env, steps, targets
        self.real, self.folder = targets[0].dir.abspath, tempfile.mkdtemp()

    def require_only_splits(self, names: tuple[str, ...], sources: list[Node]) -> None:
        for name in names:
            Path(self.folder, name).write_bytes(_SAMPLE)
        self._perform(sources)
        paths = [os.path.join(self.folder, name) for name in names]
        chunks = [files.parts(path) for path in paths]
        expected = {each for path, parts in zip(paths, chunks, strict=True) for each in (path + files.MANIFEST, *parts)}
        if others := {os.path.join(self.folder, name) for name in os.listdir(self.folder)} ^ expected:
            raise self._fault(f"does more than split a file: see {os.path.basename(min(others))}")
        if any(b"".join(Path(part).read_bytes() for part in parts) != _SAMPLE for parts in chunks):
            raise self._fault("changes the bytes that it splits")

    def text_written(self, sources: list[Node]) -> str:
        self._perform(sources)
        if os.listdir(self.folder) != [self.targets[0].name]:
            raise self._fault("does not write its target alone")
        data = Path(self.folder, self.targets[0].name).read_bytes()
        if not 0 < len(data) <= _LONGEST_TEXT or not data.isascii() or b"\0" in data:
            raise self._fault("writes more than a short text")
        return data.decode()

    def _perform(self, sources: list[Node]) -> None:
        self.sandbox.is_sealed, self.sandbox.refused = True, []
        try:
            for step in map(self._redirected, self.steps):
                if status := step(target=self._moved(self.targets), source=self._moved(sources), env=self.env):
                    raise RuntimeError(status)
        except Exception as error:
            self.sandbox.refused.append(f"fails on a stand-in file ({error!r:.80})")
        finally:
            self.sandbox.is_sealed = False
        if self.sandbox.refused:
            raise self._fault(self.sandbox.refused[0])

    def _redirected(self, function: Any) -> Any:
        """A copy of the function in whose variables the targets' folder is replaced by the stand-in folder."""
        if not isinstance(function, types.FunctionType):
            return function
        used = {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}
        variables = function.__globals__ | {name: self._moved(value) for name, value in used.items()}
        cells = tuple(types.CellType(self._moved(cell.cell_contents)) for cell in function.__closure__ or ())
        copy = types.FunctionType(function.__code__, variables, None, self._moved(function.__defaults__), cells)
        copy.__kwdefaults__ = {name: self._moved(value) for name, value in (function.__kwdefaults__ or {}).items()}
        return copy

    def _moved(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._moved, value))
        path = str(value) if isinstance(value, str | Path) else getattr(value, "abspath", None)
        if not isinstance(path, str) or not (path + os.sep).startswith(self.real + os.sep):
            return value
        moved = self.folder + path.removeprefix(self.real)
        return type(value)(moved) if isinstance(value, str | Path) else self.env.fs.File(moved)

    def _fault(self, what: str) -> PrebuiltError:
        return PrebuiltError(f"its Python step {name_of(self.steps[0])} {what}")


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
