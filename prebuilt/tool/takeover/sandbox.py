"""Runs a fork's code in a forked copy of scons, to learn what it does without letting it happen.

It guards against accidents, not malice: the same code is about to run for real.
"""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from prebuilt.errors import PrebuiltError

T = TypeVar("T")
# Audit events, each with the positions of the paths that it changes.
_CHANGES = {
    **dict.fromkeys(("os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.utime", "os.truncate"), (0,)),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}
_REACHES_OUT = ("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.posix_spawn", "socket.connect")
_MODULES = (".py", ".pyc", ".so")


class Sandbox:
    """Allows writes only in `scratch`. While `is_sealed`, it also forbids other reads, and starting programs."""

    def __init__(self, scratch: str) -> None:
        self.scratch, self.is_sealed = os.path.realpath(scratch), False
        self.refused: list[str] = []

    def is_outside(self, path: object) -> bool:
        if not isinstance(path, str | bytes | os.PathLike):
            return False  # a descriptor that is open already
        name = os.path.abspath(os.fsdecode(path))
        return name != os.devnull and not name.startswith(self.scratch + os.sep)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._refuse("changes", arguments[0])
        elif event == "open" and self.is_sealed and not str(arguments[0]).endswith(_MODULES):
            self._refuse("reads", arguments[0])
        elif event in _CHANGES:
            for position in _CHANGES[event]:
                self._refuse("changes", arguments[position])
        elif event in _REACHES_OUT and self.is_sealed:
            self.refused.append("starts a program or a connection")
            raise PermissionError(event)

    def _refuse(self, verb: str, path: Any) -> None:
        if self.is_outside(path):
            self.refused.append(f"{verb} {os.path.basename(os.fsdecode(path))}")
            raise PermissionError(f"it {verb} {os.fsdecode(path)}")


def run(function: Callable[[Sandbox], T]) -> T:
    with tempfile.TemporaryDirectory(prefix="prebuilt-") as scratch:
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                with open(writer, "wb") as pipe:
                    pickle.dump(_attempt(function, Sandbox(scratch)), pipe)
            finally:
                os._exit(0)  # without scons's own exit handlers
        os.close(writer)
        with open(reader, "rb") as pipe:
            answer = pipe.read()
        os.waitpid(child, 0)
    result: T | PrebuiltError = pickle.loads(answer) if answer else PrebuiltError("its process died")
    if isinstance(result, PrebuiltError):
        raise result
    return result


def _attempt(function: Callable[[Sandbox], T], sandbox: Sandbox) -> T | PrebuiltError:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(nowhere, descriptor)
    tempfile.tempdir, sys.dont_write_bytecode = sandbox.scratch, True
    sys.addaudithook(sandbox.audit)
    try:
        return function(sandbox)
    except BaseException as error:  # also the SystemExit of an Exit()
        return PrebuiltError(f"{type(error).__name__}: {error}")
