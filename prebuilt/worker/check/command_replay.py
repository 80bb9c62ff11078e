"""The replay check of a command: in a fresh process, does each saved JIT compute what its plain function did?"""

import traceback
from typing import Any

import numpy as np
from tinygrad.engine import jit as tinygrad_jit

from prebuilt.errors import PrebuiltError
from prebuilt.jobs.replaying import holds_jit
from prebuilt.jobs.tasks.jits import CONSULTING, Replay, Replayed
from prebuilt.jobs.tasks.measuring import ModelStep
from prebuilt.records.built import Place
from prebuilt.worker import progress
from prebuilt.worker.check import calls, loading, notes, saved_jits, values, waiting
from prebuilt.worker.check.notes import Note
from prebuilt.worker.check.second_opinion import Probed

_REFUSAL: type[Exception] = getattr(tinygrad_jit, "JitError", AssertionError)
_NOT_SEEN = "the command did not capture it, so its plain function is not known"


class _Mismatch(Exception):
    pass


def replay(request: Replay) -> Replayed:
    waiting.open_unless_gpu()
    waiting.until_needed()
    progress.phase("replay check")
    pickles = [path for path in request.outputs if holds_jit(path)]
    path = pickles[request.number]
    try:
        jits = saved_jits.jits_in(path)
    except PrebuiltError as error:
        progress.notice(f"{path.name}: {error.cause}")
        return Replayed([], {path.name: "it does not load outside the script that wrote it"}, [], [], {})
    known = notes.read_all(request.notes)
    marks = {place: notes.mark_of(jit.captured) for place, jit in jits.items()}
    spare = [note for note in known if len(pickles) == 1 and note.marks.isdisjoint(marks.values())]
    result, matched = Replayed([], {}, [], [], {}), set[int]()
    for place, mark in marks.items():
        result.kernels[str(place) if len(pickles) > 1 else place.within] = len(mark.kernels)
        candidates = [note for note in known if mark in note.marks]
        if len(candidates) == list(marks.values()).count(mark):  # one each, so none may have another's weights
            candidates = [note for note in candidates if id(note) not in matched]
        # With no note of its own, it may be a JIT that lost or gained a kernel after it was first pickled.
        candidates = candidates or [note for note in spare if any(mark.inputs == each.inputs for each in note.marks)]
        try:
            note = _check(place, jits[place], candidates)
        except calls.Unrepeatable as obstacle:
            result.unchecked[str(place)] = str(obstacle)
            models = (model for note in candidates for model in note.models)
            result.models.extend(model._replace(place=place) for model in models)
        else:
            matched.add(id(note))
            result.checked.append(place)
            result.models.extend(model._replace(place=place) for model in note.models)
            if note.models and note.call:
                result.steps.append(ModelStep(place, note.call.inputs))
                if note.models[0].is_whole and (request.notes / CONSULTING).exists():
                    _probed(jits[place], note.call, note.models[0].digest).leave_in(request.notes)
    return result


def _probed(jit: Any, call: calls.Call, digest: str) -> Probed:
    probed, generator = Probed(digest, [], []), np.random.default_rng(0)
    for _ in range(2):
        tensors = call.tensors(
            [values.other_than(each, None, generator) for each in call.inputs], calls.expected_by(jit.captured)
        )
        arrays = values.read(call.run(jit, tensors))
        probed.feeds.append({each.name: arrays[f"argument {each.name}"] for each in call.inputs})
        probed.first_outputs.append(arrays["result"])
    return probed


def _check(place: Place, jit: Any, candidates: list[Note]) -> Note:
    """JITs that differ in their weights alone have one mark, and then it must match one of their functions."""
    if not candidates:
        raise calls.Unrepeatable(_NOT_SEEN)
    loading.check_launches(jit.captured)
    doubts, mismatches = [], []
    for note in candidates:
        try:
            _hold_to(note, place, jit)
            return note
        except calls.Unrepeatable as obstacle:
            doubts.append(str(obstacle))
        except _Mismatch as mismatch:
            mismatches.append(str(mismatch))
            if note.doubt or (note.has_state and len(candidates) > 1):
                doubts.append(note.doubt or "it keeps state of its own, and cannot be told from another JIT")
    if doubts:
        raise calls.Unrepeatable(doubts[0])
    raise PrebuiltError(
        f"{place} does not compute what its plain function does: {mismatches[0]}",
        "look for a value that the JIT froze at capture, or try other flags or another tinygrad",
    )


def _hold_to(note: Note, place: Place, jit: Any) -> None:
    if not (call := note.call):
        raise calls.Unrepeatable(note.obstacle)

    def run(inputs: list[Any]) -> dict[str, Any]:
        try:
            return values.read(call.run(jit, call.tensors(inputs, calls.expected_by(jit.captured))))
        except _REFUSAL as error:
            traceback.print_exc()
            raise calls.Unrepeatable("it refused arguments like those that it was captured with") from error

    # A call on other tensors goes first, so that whatever the JIT wrongly keeps from call to call shows.
    on_own = {} if note.has_state else run((note.captured or note.cases[0]).inputs)
    for case in note.cases:
        actual = run(case.inputs)
        if fault := values.difference(actual, case.expected, values.LOOSE if note.is_tuned else values.EXACT):
            raise _Mismatch(fault)
    if empty := values.all_nan(actual):
        if empty[0] in values.all_nan(on_own or actual):
            raise PrebuiltError(
                f"{place} gives nothing but NaN as its {empty[0]}, and so does its plain function",
                "check the script and the weights, and try FLOAT16=0 if it is set",
            )
        raise calls.Unrepeatable(f"its {empty[0]} is all NaN on inputs other than the script's")
    if on_own and note.captured and (fault := values.difference(on_own, note.captured.expected, values.EXACT)):
        raise PrebuiltError(
            f"{place} no longer computes what it did when it was captured: {fault}",
            "find what changes its weights afterwards, and do that before the JIT's first call",
        )
    for name, array in actual.items():
        if array.dtype.kind == "f" and (count := np.count_nonzero(np.isnan(array))):
            progress.notice(f"{place}: {count} values of its {name} are NaN, as its plain function's are")
