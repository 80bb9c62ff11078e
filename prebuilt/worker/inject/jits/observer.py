"""Takes note of each JIT that a script captures and pickles, and of the ONNX models that it runs.

It only reads. A tensor that it made, or a kernel that it lowered, would change the numbers in the script's pickles.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tinygrad.dtype import dtypes
from tinygrad.helpers import ContextVar
from tinygrad.tensor import Tensor

from prebuilt.storage import digests
from prebuilt.worker.check import calls, notes, saved_jits
from prebuilt.worker.inject.jits import forgetting, onnx_guard
from prebuilt.worker.inject.jits.assignments import Assignments
from prebuilt.worker.inject.jits.bindings import Bindings
from prebuilt.worker.inject.jits.seen import Capture, Fed, ModelRun, SeenCall, SeenJit, Settings


class Observer:
    def __init__(self, begin: Callable[[], None], finish: Callable[[Observer], None]) -> None:
        self.calls = 0
        self.pickled: list[SeenJit] = []
        self.captures: list[Capture] = []
        self.assignments = Assignments()
        self._begin, self._finish, self._pid = begin, finish, 0
        self._by_jit: weakref.WeakKeyDictionary[Any, SeenJit] = weakref.WeakKeyDictionary()
        self._by_capture: dict[int, SeenJit] = {}
        self._digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._capturing: SeenJit | None = None
        self._model_ends: tuple[dict[str, Any], Any] | None = None  # the last model's inputs and first output
        self._is_in_function = False
        self._is_finished = False

    def watch_jits(self) -> None:
        jit_class, capture_class = saved_jits.classes()
        call, reduce = jit_class.__call__, capture_class.__reduce__

        def observed_call(jit: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_finished:
                return call(jit, *args, **kwargs)
            if not self.calls:
                self._begin()
            self.calls += 1
            if jit.cnt > 1 or jit.fxn is None:
                return call(jit, *args, **kwargs)
            return self._early_call(jit, lambda: call(jit, *args, **kwargs))

        def observed_reduce(captured: Any) -> Any:
            if seen := self._by_capture.get(id(captured)):
                self._note_pickling(seen, captured)
            return reduce(captured)

        jit_class.__call__, capture_class.__reduce__ = observed_call, observed_reduce
        self.assignments.watch(lambda: bool(self.captures) and not (self._is_in_function or self._is_finished))

    def _early_call(self, jit: Any, call: Callable[[], Any]) -> Any:
        """The plain call or the capturing one. The arguments are read inside, where tinygrad has realised them."""
        function, is_capture, made = jit.fxn, jit.cnt == 1, []
        if not is_capture or jit not in self._by_jit:
            self._by_jit[jit] = SeenJit(function)
        seen = self._by_jit[jit]
        seen.bindings.append(Bindings(function))
        if _pickles_no_counts(jit):
            seen.bindings[-1].keep()

        def reading_arguments(*args: Any, **kwargs: Any) -> Any:
            with _noting_obstacles(seen if is_capture else None):
                described, tensors = calls.describe(args, kwargs)
                made.append((SeenCall(described, [calls.contents(tensor) for tensor in tensors], {}), tensors))
            given = _sources(kwargs)
            result = function(*args, **kwargs)
            if is_capture and not args and len(seen.models) == 1 and isinstance(result, Tensor):
                seen.is_model = self._model_ends == (given, _source(result))
            self._model_ends = None
            return result

        jit.fxn, outer, self._capturing = reading_arguments, self._capturing, seen if is_capture else self._capturing
        was_in_function, self._is_in_function = self._is_in_function, True
        try:
            result = call()
        finally:
            jit.fxn, self._capturing, self._is_in_function = function, outer, was_in_function
        with _noting_obstacles(seen if is_capture else None):
            for seen_call, tensors in made:
                seen_call.results.update(_whole(seen_call.call.results(result, tensors)))
            if jit.captured is not None:
                self._note_capture(seen, jit.captured, made[0][0] if made else None)
            elif made:
                seen.first = made[0][0]
        return result

    def _note_capture(self, seen: SeenJit, captured: Any, call: SeenCall | None) -> None:
        self._by_capture[id(captured)] = seen
        weakref.finalize(captured, self._note_release, id(captured)).atexit = False
        seen.capture, seen.settings, seen.captured_at = call, _settings(), self.calls
        if call:
            self.captures.append(Capture(self.calls, code_of(seen.function), call.call.inputs))
        seen.expected = calls.expected_by(captured)
        if any(each.variables for each in seen.expected):
            raise calls.Unrepeatable("an argument of it depends on a symbolic variable")

    def _note_release(self, capture: int) -> None:
        """Its models would have gone with it. We keep their weights alone."""
        for run in self._by_capture.pop(capture).models:
            forgetting.forget_results(run.runner)

    def _note_pickling(self, seen: SeenJit, captured: Any) -> None:
        seen.pickled_at = self.calls
        seen.picklings += 1
        for bindings in seen.bindings:
            bindings.keep()
        if seen not in self.pickled:
            self.pickled.append(seen)
        with _noting_obstacles(seen):
            seen.marks.add(notes.mark_of(captured))
            if self._pid != os.getpid():
                self._pid = os.getpid()
                self._finish_at_exit()

    def _finish_at_exit(self) -> None:
        """`atexit` is too late: by then no thread can start. These handlers run before it, the last one first."""
        importlib.import_module("concurrent.futures.thread")  # its handler closes every pool
        threading._register_atexit(self.finish)  # type: ignore[attr-defined]
        os._exit = functools.partial(self._leave, os._exit)

    def _leave(self, leave: Callable[[int], Any], status: int) -> Any:
        if not status:
            self.finish()
        return leave(status)

    def finish(self) -> None:
        has_failed = hasattr(sys, "last_value")
        if self._pid == os.getpid() and not self._is_finished and not has_failed:
            self._is_finished = True
            with contextlib.redirect_stdout(sys.stderr):  # a script's standard output may be its pickle
                self._finish(self)

    def watch_models(self, module: Any) -> None:
        onnx_guard.install(module)
        runner_class = module.OnnxRunner
        initialise, call = runner_class.__init__, runner_class.__call__

        @functools.wraps(initialise)
        def observed_init(runner: Any, model_path: Any, *args: Any, **kwargs: Any) -> None:
            initialise(runner, model_path, *args, **kwargs)
            is_file = isinstance(model_path, str | os.PathLike)  # perhaps a copy that will soon be gone
            self._digests[runner] = digests.of_bytes([model_path]) if is_file else ""

        @functools.wraps(call)
        def observed_call(runner: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            seen = self._capturing
            outputs = call(runner, inputs, *args, **kwargs)
            if seen and runner in self._digests:  # the branch of an If is a runner too, made otherwise
                with _noting_obstacles(seen):
                    fed = {name: _fed(inputs[name], spec) for name, spec in runner.graph_inputs.items()}
                    seen.models.append(ModelRun(runner, self._digests[runner], fed, _settings()))
                    self._model_ends = _sources(inputs), _source(next(iter(outputs.values())))
            return outputs

        runner_class.__init__, runner_class.__call__ = observed_init, observed_call


def code_of(function: Any) -> Any:
    """The same for all the closures of one `def`."""
    return getattr(getattr(function, "func", function), "__code__", type(function))


def _pickles_no_counts(jit: Any) -> bool:
    """Before 0.13 a JIT holds bare buffers, and their pickles tell whether a tensor still refers to them."""
    return hasattr(jit, "add_linear")


def _settings() -> Settings:
    return {name: variable.value for name, variable in ContextVar._cache.items() if name != "DEBUG"}


def _fed(value: Any, declared: Any) -> Fed:
    if isinstance(value, Tensor):
        return Fed(tuple(value.shape), value.dtype, value.device)
    return Fed(tuple(getattr(value, "shape", declared.shape)), declared.dtype, "")


def _source(value: Any) -> Any:
    """What a tensor is computed from, if moves between devices and casts between floats do not count."""
    uop = getattr(value, "uop", None)
    while uop is not None and (uop.op.name in ("COPY", "CONTIGUOUS") or _is_float_cast(uop)):
        uop = uop.src[0]
    return uop


def _is_float_cast(uop: Any) -> bool:
    return uop.op.name == "CAST" and all(dtypes.is_float(each.dtype) for each in (uop, uop.src[0]))


def _sources(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _source(value) for name, value in values.items()}


def _whole(tensors: dict[str, Any]) -> dict[str, tuple[str, bytearray]]:
    whole = {name: each for name, each in tensors.items() if each.dtype.fmt and calls.is_whole(each)}
    return {name: (each.dtype.fmt, data) for name, each in whole.items() if (data := calls.contents(each))}


@contextlib.contextmanager
def _noting_obstacles(seen: SeenJit | None) -> Iterator[None]:
    """Whatever goes wrong in the observer, the script goes on."""
    try:
        yield
    except Exception as error:
        if seen:
            seen.obstacle = notes.reason(error)
