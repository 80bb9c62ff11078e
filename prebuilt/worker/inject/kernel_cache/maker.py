"""Gets schedules, kernels and binaries from the cache, and has the missing ones made.

Schedules and kernels are made in workers, even one at a time. So this process builds the same objects in the same
order whatever the cache holds, and a script's own `pickle.dump` writes the same bytes.
"""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from prebuilt.worker import cores, progress
from prebuilt.worker.inject.kernel_cache import graphs, pool
from prebuilt.worker.inject.kernel_cache.conditions import Conditions
from prebuilt.worker.inject.kernel_cache.entries import Entries, Locks, key_of
from prebuilt.worker.inject.kernel_cache.patches import Patched
from prebuilt.worker.inject.kernel_cache.pool import Lowered, Pool


class Method(NamedTuple):
    """How tinygrad makes something of a graph."""

    name: str  # stands for the rest in a key
    make: Callable[[Any], Any]
    is_kernel: bool = False
    is_current: Callable[[], bool] = lambda: True  # whether the name still stands for the rest


class _Task(NamedTuple):
    key: str
    method: str
    graph: bytes


class Maker:
    def __init__(self, conditions: Conditions, folder: str, jobs: int | None) -> None:
        self.conditions = conditions
        self.kernels_lowered = 0
        self.in_worker = False
        self.entries, self._jobs = Entries(folder), jobs
        self._locks = Locks(os.path.join(os.path.dirname(folder), "locks"))
        self._workers: Pool[_Task] = Pool(self._prepare_worker, self._perform)
        self._methods: dict[str, Method] = {}
        self._forked_under = ""
        self._made: dict[str, bytes] = {}  # until it is asked for: the disk may be full
        self._failed: set[str] = set()
        self._patched = False
        self._one_batch = threading.RLock()  # two threads would take each other's replies

    def know(self, method: Method) -> None:
        """A worker has only the methods that were known when it began."""
        if method.name not in self._methods:
            self._workers.stop()
            self._methods[method.name] = method

    def get(self, method: Method, graph: Any, beside: Callable[[], Sequence[Any]] = tuple) -> Any:
        """What `method` makes of the graph, or None if the caller must make it. A miss also makes those `beside` it."""
        if (state := self.identify(self.conditions.of_process)) is None or not (task := _task(state, method, graph)):
            return None
        data = self._made.pop(task.key, None) or self.entries.read(task.key)
        if data is None and task.key not in self._failed:
            others = (_task(state, method, other) for other in beside())
            missing = {each.key: each for each in others if each and self._is_missing(each.key)}
            with self._one_batch:
                self._make(state, method, list((missing | {task.key: task}).values()))
            data = self._made.pop(task.key, None)
        if data is None:
            return None
        product, reads = graphs.decode(data)
        self.conditions.variables.repeat(reads)
        return product

    def binary(self, compiler: Any, source: str, compile_it: Callable[[], bytes]) -> bytes:
        if (state := self.identify(lambda: self.conditions.of_compiler(compiler))) is None:
            return compile_it()
        key = key_of("binary", state, source)
        if (binary := self.entries.read(key)) is None:
            self.entries.write(key, binary := compile_it())
        return binary

    def identify(self, conditions: Callable[[], str]) -> str | None:
        """None if the cache may not be used. After a patch that is for good: tinygrad may remember its answers."""
        if self._patched or not self.conditions.setting("CACHELEVEL", 2):
            return None
        try:
            return conditions()
        except Patched as place:
            self._patched = True
            self._workers.stop()
            progress.notice(f"{place} has been changed, so kernels are lowered afresh, on one core")
            return None

    def count_kernel(self) -> None:
        self.kernels_lowered += 1
        progress.detail(f"{self.kernels_lowered} kernels lowered")

    def _is_missing(self, key: str) -> bool:
        return key not in self._failed and key not in self._made and self.entries.read(key) is None

    def _make(self, state: str, method: Method, tasks: list[_Task]) -> None:
        self._methods = {name: known for name, known in self._methods.items() if known.is_current()}
        self.know(method)
        if state != self._forked_under:
            self._workers.stop()
            self._forked_under = state
        tasks.sort(key=lambda task: -len(task.graph))  # so that no long one is left for last
        allowed = self.conditions.setting("PARALLEL", cores.available())  # on 0.14 it knows a container's quota
        most = pool.limit(min(allowed, self._jobs or allowed), len(self._workers))
        taken: set[int] = set()

        def width() -> int:
            """The first worker has this rule's own core. The compiles on a machine share the others."""
            for core in range(1, most):
                if len(taken) + 1 < len(tasks) and core not in taken and self._locks.take(core):
                    taken.add(core)
            return 1 + len(taken)

        try:
            for task, reply in self._workers.run(tasks, width):
                if reply.data is None:
                    self._failed.add(task.key)
                else:
                    self._made[task.key] = reply.data
                if reply.made and method.is_kernel:
                    self.count_kernel()
        finally:
            for core in taken:
                self._locks.release(core)

    def _prepare_worker(self) -> None:
        self.in_worker, self._locks = True, Locks(self._locks.path)
        sys.modules["tinygrad.helpers"].Context(ALLOW_DEVICE_USAGE=0, DEBUG=0).__enter__()

    def _perform(self, task: _Task, wait: bool) -> Lowered:
        with self._locks.making(task.key, wait) as is_ours:
            if not is_ours:
                return Lowered(busy=True)
            if (data := self.entries.read(task.key)) is not None:
                return Lowered(data)
            counter = sys.modules["tinygrad.uop.ops"].UOp.unique_num
            before = next(counter)
            self.conditions.variables.recent.clear()
            product = self._methods[task.method].make(graphs.decode(task.graph))
            data = graphs.encode((product, list(self.conditions.variables.recent)))
            if next(counter) != before + 1:  # it numbered a buffer, and that number is the parent's to give
                return Lowered()
            self.conditions.watch.changes()  # raises if a module that the task imported is not the hashed one
            self.entries.write(task.key, data)
            return Lowered(data, made=True)


def _task(state: str, method: Method, graph: Any) -> _Task | None:
    try:
        encoded = graphs.encode(graph)
    except graphs.Unfit:
        return None
    return _Task(key_of(method.name, state, encoded), method.name, encoded)
