"""The replay check of a command, whose cases come from the plain function of each JIT."""

from typing import Any

import numpy as np

from prebuilt.errors import Misfit, PrebuiltError
from prebuilt.jobs.tasks.jits import CONSULTING, Replay, Replayed
from prebuilt.jobs.tasks.measuring import ModelStep
from prebuilt.records.built import Place
from prebuilt.worker import progress
from prebuilt.worker.check import calls, loading, notes, replay, values
from prebuilt.worker.check.notes import NOT_SEEN, Mark, Note
from prebuilt.worker.check.replay import Case, SavedJit
from prebuilt.worker.check.second_opinion import Probed


def check(request: Replay) -> Replayed:
    progress.phase("replay check")
    path, result = request.pickle, Replayed([], {}, [], [], {}, list(request.accounted))
    try:
        found = {Place(path.name, within): jit for within, jit in loading.jits_in(path).items()}
    except loading.NeedsItsScript as error:
        progress.notice(f"{path.name}: {error.cause}")
        return result._replace(unchecked={path.name: "it does not load outside the script that wrote it"})
    except Misfit as misfit:
        return result._replace(unchecked={path.name: misfit.cause})
    except PrebuiltError as error:
        raise PrebuiltError(f"{path.name}: {error.cause}", "check the script that writes it") from None
    pairing = _Pairing(notes.read_all(request.notes), list(map(notes.mark_of, found.values())), request.is_only)
    for (place, jit), mark in zip(found.items(), pairing.marks, strict=True):
        if mark:
            result.kernels[place.within if request.is_only else str(place)] = len(mark.kernels)
        # If several functions give the same results, prefer a note that no other JIT has matched.
        candidates = sorted(pairing.candidates(mark), key=lambda note: pairing.number(note) in result.accounted)
        try:
            note, saved = _check(place, jit, candidates, pairing.doubt(mark))
        except calls.Unrepeatable as obstacle:
            result.unchecked[str(place)] = str(obstacle)
            result.accounted.extend(map(pairing.number, candidates))
            result.models.extend(model._replace(place=place) for note in candidates for model in note.models)
            continue
        pairing.matched.add(id(note))
        result.accounted.append(pairing.number(note))
        result.checked.append(place)
        result.models.extend(model._replace(place=place) for model in note.models)
        if note.models:
            result.steps.append(ModelStep(place, saved.call.inputs))
            if note.models[0].is_whole and (request.notes / CONSULTING).exists():
                _probed(saved, note.models[0].digest).leave_in(request.notes)
    return result


class _Pairing:
    """Finds the notes that each saved JIT may belong to."""

    def __init__(self, known: list[Note], marks: list[Mark | None], is_only_pickle: bool) -> None:
        self.known, self.marks, self.matched = known, marks, set[int]()
        self._spare = [note for note in known if is_only_pickle and note.marks.isdisjoint(marks)]

    def number(self, note: Note) -> int:
        return list(map(id, self.known)).index(id(note))

    def candidates(self, mark: Mark | None) -> list[Note]:
        found = [note for note in self.known if not mark or mark in note.marks]
        if len(found) == self.marks.count(mark):  # there is one note for each JIT, so no two may share one
            found = [note for note in found if id(note) not in self.matched]
        if found or not mark:
            return found
        # With no note of its own, it may be a JIT that lost or gained a kernel after it was first pickled.
        return [note for note in self._spare if any(mark.inputs == each.inputs for each in note.marks)]

    def doubt(self, mark: Mark | None) -> str:
        """Why a correct JIT might match none of its candidates, or ""."""
        return NOT_SEEN if not mark and len(self.marks) > len(self.known) else ""


def _probed(saved: SavedJit, digest: str) -> Probed:
    probed, generator = Probed(digest, [], []), np.random.default_rng(0)
    for _ in range(2):
        saved.feed([values.other_than(each, None, generator) for each in saved.call.inputs])
        arrays = saved.step()
        probed.feeds.append({each.name: arrays[calls.argument_name(each)] for each in saved.call.inputs})
        probed.first_outputs.append(arrays["result"])
    return probed


def _check(place: Place, jit: Any, candidates: list[Note], doubt: str) -> tuple[Note, SavedJit]:
    """Replay a JIT against its candidate notes. JITs that differ only in weights share a mark, so any one may match."""
    if not candidates:
        raise calls.Unrepeatable(NOT_SEEN)
    loading.check_launches_on_gpu(jit)
    scratch, doubts, mismatches, refusals = replay.scratch_of(jit), [], [], []
    for note in candidates:
        try:
            if not note.call:
                raise calls.Unrepeatable(note.obstacle)
            _hold_to(note, place, saved := replay.of_script(jit, note.call), scratch)
            return note, saved
        except replay.Refused as refusal:
            refusals.append(str(refusal))
        except calls.Unrepeatable as obstacle:
            doubts.append(str(obstacle))
        except replay.Mismatch as mismatch:
            mismatches.append((note, str(mismatch)))
            doubts += filter(None, [note.doubt, doubt])
    if len(mismatches) > 1 and any(note.has_state for note, _ in mismatches):
        doubts.append("it keeps state of its own, and cannot be told from another JIT")
    if doubts or not mismatches:
        raise calls.Unrepeatable((doubts or refusals)[0])
    raise PrebuiltError(
        f"{place} does not compute what its plain function does: {mismatches[0][1]}",
        "look for a value that the JIT froze at capture, or try other flags or another tinygrad",
    )


def _hold_to(note: Note, place: Place, saved: SavedJit, scratch: list[Any]) -> None:
    # First call it on other tensors, to expose anything that the JIT wrongly keeps between calls.
    first = [] if note.has_state else [Case((note.captured or note.cases[0]).inputs, {})]
    results = replay.replay(saved, scratch, [*first, *note.cases], values.LOOSE if note.is_tuned else values.EXACT)
    actual, on_own = results[-1], results[0] if first else {}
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
