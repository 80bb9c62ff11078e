"""Runs the plain function of each pickled JIT, in the script's process, after the script has ended."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Context, Tensor
from tinygrad.tensor import all_tensors

from prebuilt.jobs.tasks.jits import ModelSeen
from prebuilt.worker import progress
from prebuilt.worker.check import calls, notes, values
from prebuilt.worker.inject.jits import forgetting
from prebuilt.worker.inject.jits.observer import Observer, code_of
from prebuilt.worker.inject.jits.seen import SeenCall, SeenJit

_SEED = 2


def write_notes(observer: Observer, folder: Path) -> None:
    progress.phase("running the plain functions")
    has_new_weights = observer.assignments.are_new_weights()
    found = [(seen, _note(seen, observer)) for seen in observer.pickled]
    keeps_state = sum(note.has_state for _, note in found)
    for seen, note in found:
        if note.has_state and (keeps_state > 1 or seen.pickled_at != observer.calls):
            note = note._replace(
                doubt="it keeps state of its own, which other calls may have changed since it was saved"
            )
        if (keeps_state or has_new_weights) and note.captured:  # what one JIT changes, another may read
            note = note._replace(captured=notes.Case(note.captured.inputs, {}))
        notes.write(folder, note)


def _note(seen: SeenJit, observer: Observer) -> notes.Note:
    models = tuple(
        ModelSeen(run.digest, {name: each.shape for name, each in run.inputs.items()}, seen.is_model)
        for run in seen.models
    )
    note = notes.Note(frozenset(seen.marks), models, seen.obstacle)
    if note.obstacle:
        return note
    try:
        if seen.bindings[-1].have_changed():
            seen.bindings[0].restore()
        with Context(**seen.settings):
            return _with_cases(note, _Function(seen), _was_reused(seen, observer))
    except calls.Unrepeatable as error:
        return note._replace(obstacle=str(error))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return note._replace(obstacle=f"its function raised {type(error).__name__} when it was called again")


def _was_reused(seen: SeenJit, observer: Observer) -> bool:
    """Whether the script may have changed the function's objects, to make a later JIT or pickle of them."""
    assert seen.capture
    code, inputs = code_of(seen.function), seen.capture.call.inputs
    return seen.picklings > 1 or any(
        later.at > seen.captured_at and (later.code is code or later.inputs == inputs) for later in observer.captures
    )


def _with_cases(note: notes.Note, function: "_Function", was_reused: bool) -> notes.Note:
    """One call of the function is enough for most JITs, and it is the dear part of the check."""
    cases = [function.on_new_inputs()]
    if function.has_state:
        cases.append(function.on_new_inputs())
    elif was_reused and function.has_changed():
        raise calls.Unrepeatable("the script changed what its function computes, after the first call")
    return note._replace(
        call=function.call.portable(),
        captured=function.case_of(function.seen.capture),
        cases=tuple(cases),
        has_state=function.has_state,
        is_tuned=any(os.environ.get(name, "0") != "0" for name in ("JITBEAM", "IGNORE_JIT_FIRST_BEAM")),
    )


class _Function:
    def __init__(self, seen: SeenJit) -> None:
        assert seen.capture
        self.seen, self.call, self.has_state = seen, seen.capture.call, False
        self.captured = list(map(values.flat, self.call.inputs, seen.capture.inputs))
        self.own = self.case_of(seen.first) or self.case_of(seen.capture)
        self.generator = np.random.default_rng(_SEED)

    def case_of(self, seen: SeenCall | None) -> notes.Case | None:
        if not seen or seen.call.inputs != self.call.inputs or None in seen.inputs:
            return None
        results = {name: np.frombuffer(data, form) for name, (form, data) in seen.results.items()}
        return notes.Case(list(map(values.flat, self.call.inputs, seen.inputs)), results)

    def on_new_inputs(self) -> notes.Case:
        inputs = [
            captured if self._is_weight(number) else values.other_than(each, captured, self.generator)
            for number, (each, captured) in enumerate(zip(self.call.inputs, self.captured, strict=True))
        ]
        return notes.Case(inputs, self._run(inputs))

    def _is_weight(self, number: int) -> bool:
        """Early tinygrads take the tensors in a container for weights. So do we, unless the script varied them."""
        is_input = number < len(self.seen.expected)
        return not is_input and bool(self.own and np.array_equal(self.own.inputs[number], self.captured[number]))

    def has_changed(self) -> bool:
        """Whether it steadily gives something else than in the script's own call. An unsteady one has Python state."""
        if not self.own or not self.own.expected:
            return False
        now = self._run(self.own.inputs)
        if not values.difference(now, self.own.expected, values.EXACT):
            return False
        return not values.difference(self._run(self.own.inputs), now, values.EXACT)

    def _run(self, inputs: list[Any]) -> dict[str, Any]:
        for model in self.seen.models:
            forgetting.forget_constants(model.runner)
        with self._noting_state():
            results = self.call.run(self.seen.function, self.call.tensors(inputs, self.seen.expected))
        return values.read(results)

    @contextlib.contextmanager
    def _noting_state(self) -> Iterator[None]:
        """A function has state if it assigns to a tensor that was there before its arguments were."""
        earlier = {tensor.uop.base for reference in list(all_tensors) if (tensor := reference()) is not None}
        standard = {name: getattr(Tensor, name) for name in ("assign", "__setitem__")}

        def noting(method: Any) -> Any:
            def assign(tensor: Any, *args: Any, **kwargs: Any) -> Any:
                self.has_state |= tensor.uop.base in earlier and tensor.uop.base.realized is not None
                return method(tensor, *args, **kwargs)

            return assign

        for name, method in standard.items():
            setattr(Tensor, name, noting(method))
        try:
            yield
        finally:
            for name, method in standard.items():
                setattr(Tensor, name, method)
