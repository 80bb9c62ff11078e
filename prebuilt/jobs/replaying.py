"""Runs a command under the observer, and replays every JIT that it saved."""

import contextlib
import importlib.util
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from prebuilt.jobs.child import ChildFailed
from prebuilt.jobs.job import Job
from prebuilt.jobs.tasks.jits import CONSULT, CONSULTING, NOTE, PROBED, REPLAY, Consult, Replay, Replayed
from prebuilt.protocol import JIT_CALLED, JIT_NOTES
from prebuilt.records import flags, recipe
from prebuilt.storage import files

_JIT_CLASS, _BLOCK = b"CapturedJit", 1 << 20
_WHAT = "the replay check"


def holds_jit(path: files.StrPath) -> bool:
    """Every form of pickle spells out the classes that it needs."""
    with files.open_joined(path) as file:
        tail = b""
        while block := file.read(_BLOCK):
            if _JIT_CLASS in (tail := tail[-len(_JIT_CLASS) :] + block):
                return True
    return False


@contextlib.contextmanager
def observing(job: Job) -> Iterator[Path]:
    """Scripts that start meanwhile leave their notes in the folder yielded."""
    (notes := job.stage.path / JIT_NOTES).mkdir()
    try:
        yield notes
    finally:
        shutil.rmtree(notes, ignore_errors=True)


@contextlib.contextmanager
def started(job: Job, folder: Path, notes: Path) -> Iterator[Callable[[], Replayed]]:
    """The call yielded replays the outputs in `folder`. Its first process starts beside the command."""
    outputs = [folder / name for name in job.declaration.outputs]
    if not job.package:
        yield lambda: _unchecked([path for path in outputs if holds_jit(path)], "the build declares no tinygrad")
        return

    def replay() -> Replayed:
        if not (count := sum(map(holds_jit, outputs))):
            reason = "the command pickled a JIT, but wrote it in no form that loads as a pickle"
            return _unchecked(outputs[:1] if any(notes.glob(f"*{NOTE}")) else [], reason)
        parts = [first.result(), *(job.child.task(_WHAT, REPLAY, Replay(outputs, n, notes)) for n in range(1, count))]
        return Replayed(
            [place for part in parts for place in part.checked],
            {place: reason for part in parts for place, reason in part.unchecked.items()},
            [model for part in parts for model in part.models],
            [step for part in parts for step in part.steps],
            {place: count for part in parts for place, count in part.kernels.items()},
        )

    with job.child.started(_WHAT, REPLAY, Replay(outputs, 0, notes), notes / JIT_CALLED) as first:
        yield replay


@contextlib.contextmanager
def consulting(job: Job, notes: Path) -> Iterator[Callable[[], list[str]]]:
    """The call yielded gives the digests of the models that onnxruntime agrees with, and raises for a wrong one."""
    models = recipe.inputs(job.recipe, recipe.Role.ONNX)
    if not models or not job.package or not importlib.util.find_spec("onnxruntime"):
        yield list
        return

    def consult() -> list[str]:
        try:
            return waiting.result() if any(notes.glob(f"*{PROBED}")) else []
        except ChildFailed as crash:  # its own fault says nothing of the pickle
            job.console.say(f"{job.name}: not compared with onnxruntime: {crash.cause}")
            return []

    (notes / CONSULTING).touch()
    sources = {digest: Path(job.declaration.path(name)) for name, digest in models.items()}
    request = Consult(sources, notes, flags.is_half(job.declaration.flags))
    with job.helper.started("the comparison with onnxruntime", CONSULT, request, notes / JIT_CALLED) as waiting:
        yield consult


def _unchecked(outputs: list[Path], reason: str) -> Replayed:
    return Replayed([], {path.name: reason for path in outputs}, [], [], {})
