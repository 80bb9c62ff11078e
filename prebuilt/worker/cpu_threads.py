"""Runs CPU kernels on several cores, as tinygrad did before 0.14.

0.14 still divides each large kernel into one part for each core, but then runs the parts in turn.
"""

import contextlib
import contextvars
import os
import threading
from collections.abc import Iterator
from typing import Any

from prebuilt.worker import compat, hooks

_SPEED_LIMIT = "ASSERT_MIN_STEP_TIME"  # by which compile3.py fails a slow model

_is_timing = contextvars.ContextVar("is_timing", default=False)


def install() -> None:
    hooks.after_import("tinygrad.engine.realize", _hook_schedules)
    hooks.after_import("tinygrad.runtime.ops_cpu", _hook_launches)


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
        self.program = program
        self.parts: list[tuple[Any, ...]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.program, name)

    def fxn(self, *arguments: Any) -> None:
        self.parts.append(arguments)


class _Launched(threading.local):
    """The kernels that this thread has launched, and that are yet to run."""

    def __init__(self) -> None:
        self._kernels: list[_Collector] = []
        self._may_wait = False

    def add(self, kernel: _Collector) -> None:
        self._kernels.append(kernel)
        if not self._may_wait:
            self.run()

    def run(self) -> None:
        kernels, self._kernels = self._kernels, []
        if kernels:
            from prebuilt.worker import kernel_queue  # most of a rule's processes never need it

            kernel_queue.run([kernel_queue.Kernel(each.program.fxn, each.parts) for each in kernels])

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        outer, self._may_wait = self._may_wait, True
        try:
            yield
        finally:
            self._may_wait = outer
            self.run()


_launched = _Launched()


def _hook_launches(ops_cpu: Any) -> None:
    launch = vars(ops_cpu.CPUProgram).get("__call__")
    if not (launch and {"fxn", "runtimevars", "lvp"} <= set(launch.__code__.co_names)):
        return  # it has threads of its own
    synchronize = ops_cpu.CPUDevice.synchronize

    def on_all_cores(program: Any, *buffers: Any, **options: Any) -> Any:
        is_timed = options.get("wait") or _is_timing.get() or _SPEED_LIMIT in os.environ
        if is_timed or program.lvp:  # the arguments of Mesa's kernels last only as long as the launch
            _launched.run()
            return launch(program, *buffers, **options)
        launch(collector := _Collector(program), *buffers, **options)
        _launched.add(collector)
        return None

    def with_ours(device: Any, *arguments: Any, **options: Any) -> None:
        """tinygrad calls this before it reads or writes a buffer."""
        _launched.run()
        synchronize(device, *arguments, **options)

    ops_cpu.CPUProgram.__call__, ops_cpu.CPUDevice.synchronize = on_all_cores, with_ours


def _hook_schedules(realize: Any) -> None:
    """A schedule's CPU kernels that follow each other run together. It holds their buffers meanwhile."""
    if not hasattr(realize, "pm_exec"):
        return
    run_linear, execute = realize.run_linear, realize.pm_exec.rewrite

    def in_batches(*arguments: Any, **options: Any) -> Any:
        with _launched.together():
            return run_linear(*arguments, **options)

    def in_order(call: Any, *arguments: Any, **options: Any) -> Any:
        if not _is_cpu_kernel(call):
            _launched.run()
        return execute(call, *arguments, **options)

    realize.run_linear, realize.pm_exec.rewrite = in_batches, in_order


def _is_cpu_kernel(call: Any) -> bool:
    return compat.is_finished_kernel(call.src[0]) and call.src[1].device == "CPU"
