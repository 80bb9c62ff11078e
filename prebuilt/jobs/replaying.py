"""Runs a command under the observer, and replays every JIT that it saved."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from prebuilt.internals.jits import NAMES_IN_A_PICKLE
from prebuilt.jobs import references
from prebuilt.jobs.child import ChildFailed
from prebuilt.jobs.job import Job
from prebuilt.jobs.tasks.jits import CONSULT, CONSULTING, NOTE, PROBED, REPLAY, Consult, Replay, Replayed
from prebuilt.protocol import JIT_NOTES
from prebuilt.records import flags, recipe
from prebuilt.storage import files, pickles


def holds_jit(path: files.StrPath) -> bool:
    with files.open_joined(path) as file:
        return pickles.mentions(file, *NAMES_IN_A_PICKLE)


@contextlib.contextmanager
def observing(job: Job) -> Iterator[Path]:
    """Scripts that start meanwhile leave their notes in the folder yielded."""
    (notes := job.stage.path / JIT_NOTES).mkdir()
    try:
        yield notes
    finally:
        shutil.rmtree(notes, ignore_errors=True)


def replay(job: Job, folder: Path, notes: Path) -> Replayed:
    """Of the outputs in `folder`. Each is loaded in a process of its own."""
    outputs = [folder / name for name in job.declaration.outputs if name not in job.unknown_containers]
    saved = [path for path in outputs if holds_jit(path)]
    if not job.package:
        return _unchecked(saved, "the build declares no tinygrad")
    if not saved:
        is_hidden = any(notes.glob(f"*{NOTE}")) and not job.unknown_containers
        reason = "the command pickled a JIT, but wrote it in no form that loads as a pickle"
        return _unchecked(outputs[:1] if is_hidden else [], reason)
    parts = [job.child.task("the replay check", REPLAY, Replay(path, len(saved) == 1, notes)) for path in saved]
    return Replayed(
        [place for part in parts for place in part.checked],
        {place: reason for part in parts for place, reason in part.unchecked.items()},
        [model for part in parts for model in part.models],
        [step for part in parts for step in part.steps],
        {place: count for part in parts for place, count in part.kernels.items()},
    )


def ask_for_probes(job: Job, notes: Path) -> None:
    """Before the command runs, if there will be an onnxruntime to give them to."""
    if recipe.inputs(job.recipe, recipe.Role.ONNX) and job.package and references.are_available(job):
        (notes / CONSULTING).touch()


def consult(job: Job, notes: Path) -> list[str]:
    """The digests of the models that onnxruntime agrees with. Raises for a wrong one."""
    if not any(notes.glob(f"*{PROBED}")):
        return []
    models = recipe.inputs(job.recipe, recipe.Role.ONNX)
    sources = {digest: Path(job.declaration.path(name)) for name, digest in models.items()}
    request = Consult(sources, notes, flags.is_half(job.declaration.flags))
    try:
        return references.task(job, "the comparison with onnxruntime", CONSULT, request)
    except ChildFailed as crash:  # its own fault says nothing of the pickle
        job.console.say(f"{job.name}: not compared with onnxruntime: {crash.cause}")
        return []


def _unchecked(outputs: list[Path], reason: str) -> Replayed:
    return Replayed([], {path.name: reason for path in outputs}, [], [], {})
