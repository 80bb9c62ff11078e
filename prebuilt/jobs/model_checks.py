"""The checks of a PrebuiltModel's pickle, and when each runs: onnxruntime's answers, then the replay check."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from prebuilt.jobs.child import Child, ChildFailed
from prebuilt.jobs.job import Job
from prebuilt.jobs.tasks import compiling
from prebuilt.jobs.tasks.compiling import ModelReplayed, StagedModel
from prebuilt.storage import digests, pickles

_WHAT = "the replay check"
_Version = tuple[digests.Stamp, str]  # of a file, with its digest


def of_finished(job: Job, model: StagedModel) -> ModelReplayed:
    _ask_onnxruntime(job, job.child, model)
    return job.child.task(_WHAT, compiling.REPLAY, model)


def beside(
    job: Job, model: StagedModel, compile_it: Callable[[], None], extract: Callable[[Child], None]
) -> ModelReplayed:
    """The replay check begins as soon as the pickle is whole, since scripts go on to try it out.

    Its result, a refusal too, counts only if the pickle is still that file when the compile has ended.
    """
    compiled = threading.Event()

    def prepare(child: Child) -> _Version | None:
        while not replay.is_ready() and not compiled.is_set():  # one process at a time, to leave the compile its core
            child.pause()
        extract(child)
        _ask_onnxruntime(job, child, model)
        has_answers = model.is_builtin or model.references.exists()
        if job.environment.target == "CPU" and not has_answers and not compiled.is_set():
            child.task(f"running {job.declaration.onnx} without the JIT", compiling.RUN_UNJITTED, model)
        _wait_for_pickle(job, child, model.pickle, compiled)
        version = _version(model.pickle)
        replay.begin()
        return version

    with job.child.started(_WHAT, compiling.REPLAY, model) as replay, job.child.beside(prepare) as preparing:
        compile_it()
        compiled.set()
        if preparing.result() == _version(model.pickle):
            return replay.result()
    return job.child.task(_WHAT, compiling.REPLAY, model)


def _ask_onnxruntime(job: Job, child: Child, model: StagedModel) -> None:
    try:
        child.task("running onnxruntime", compiling.ANSWER_PROBES, model)
    except ChildFailed as failure:
        model.references.unlink(missing_ok=True)
        job.console.say(f"{job.name}: not compared with onnxruntime, which crashed: {failure.cause}")


def _wait_for_pickle(job: Job, child: Child, pickle: Path, compiled: threading.Event) -> None:
    """On a GPU, for the compile's end: it may admit one process at a time."""
    before = broken = None
    while not compiled.is_set():
        with contextlib.suppress(OSError, pickles.BrokenPickle):
            now = digests.stamp(str(pickle))
            if job.environment.runs_on_cpu and now == before and now != broken:
                broken = now  # unless it passes
                job.targets_of(pickle)
                return
            before = now
        child.pause()


def _version(path: Path) -> _Version | None:
    with contextlib.suppress(OSError):
        return digests.stamp(str(path)), digests.of_bytes([path])
    return None
