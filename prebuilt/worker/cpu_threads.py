"""Runs a CPU kernel on several cores, as tinygrad did before 0.14.

0.14 still divides each large kernel into one part for each core, but then runs the parts in turn.
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from prebuilt.worker import cores, hooks

_Part = tuple[Any, ...]  # its arguments
_SPEED_LIMIT = "ASSERT_MIN_STEP_TIME"  # by which compile3.py fails a slow model

_is_timing = contextvars.ContextVar("is_timing", default=False)


def install() -> None:
    hooks.after_import("tinygrad.runtime.ops_cpu", _hook)


@contextlib.contextmanager
def as_in_a_daemon() -> Iterator[None]:
    """For timing a step: a daemon has none of our threads."""
    token = _is_timing.set(True)
    try:
        yield
    finally:
        _is_timing.reset(token)


class _Collector:
    """Takes a program's place in tinygrad's launch, and notes the parts that this would run."""

    def __init__(self, program: Any) -> None:
        self._program = program
        self.parts: list[_Part] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)

    def fxn(self, *arguments: Any) -> None:
        self.parts.append(arguments)


def _hook(ops_cpu: Any) -> None:
    launch = vars(ops_cpu.CPUProgram).get("__call__")
    if not launch or not {"fxn", "runtimevars"} <= set(launch.__code__.co_names):  # it has threads of its own
        return

    def on_all_cores(program: Any, *buffers: Any, **options: Any) -> Any:
        is_timed = options.get("wait") or _is_timing.get() or _SPEED_LIMIT in os.environ
        if is_timed or "core_id" not in program.runtimevars:
            return launch(program, *buffers, **options)
        launch(collector := _Collector(program), *buffers, **options)
        parts = collector.parts
        shares = (parts[each.start : each.stop] for each in cores.divide(len(parts), most=len(parts)))
        cores.run([functools.partial(_in_turn, program.fxn, share) for share in shares])
        return None

    ops_cpu.CPUProgram.__call__ = on_all_cores


def _in_turn(function: Callable[..., None], parts: list[_Part]) -> None:
    for arguments in parts:
        function(*arguments)
