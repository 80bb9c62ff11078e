"""Measures the ONNX models inside a script's larger functions, where the saved JITs cannot be given their samples.

The command runs again, and its own OnnxRunners take the samples. What it writes is thrown away. The outputs in hand
are then replayed against that run's plain functions, which ties the figures to them.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from prebuilt.errors import PrebuiltError
from prebuilt.jobs import replaying, shell
from prebuilt.jobs.job import Job
from prebuilt.jobs.tasks.jits import MEASURED, RERUN, Rerun, RunnerMeasured
from prebuilt.jobs.tasks.measuring import Measured
from prebuilt.storage import typed


def measure(job: Job, request: Rerun) -> Measured:
    with replaying.observing(job) as notes:
        (notes / RERUN).write_text(json.dumps(typed.to_json(request)))
        job.console.phase(job.name, "running its command again, for the samples")
        with _outputs_set_aside(job):
            shell.run(job, job.recipe["command"], job.recipe.get("in_place", False))
        replayed = replaying.replay(job, request.folder, notes)
        paths = sorted(notes.glob(f"*{MEASURED}"))
        runners = [typed.parse(RunnerMeasured, json.loads(path.read_text()), path) for path in paths]
    tied = {model.digest for model in replayed.models if model.place in replayed.checked}
    if len(tied) < len(request.models) or any(model.place not in replayed.checked for model in replayed.models):
        reasons = (f"{place} was not checked: {reason}" for place, reason in replayed.unchecked.items())
        reason = next(reasons, "the saved JITs do not run them all")
        raise PrebuiltError(f"its models cannot be matched to the saved file, since {reason}", "change the script")
    by_model = {name: _worst(name, runners) for name in request.models}
    return _merged(by_model)._replace(steps=tuple(replayed.steps))


@contextlib.contextmanager
def _outputs_set_aside(job: Job) -> Iterator[None]:
    out = job.stage.out
    kept = out.rename(out.with_name("set-aside"))
    out.mkdir()
    try:
        yield
    finally:
        shutil.rmtree(out)
        kept.rename(out)


def _worst(name: str, runners: list[RunnerMeasured]) -> Measured:
    """A model's worst measurement, since a script may load it several times."""
    own = [each for each in runners if each.model == name]
    if faults := [each.fault for each in own if each.fault]:
        raise PrebuiltError(f"{name}, as its script runs it: {faults[0]}")
    if not own:
        raise PrebuiltError(f"no JIT that the command saves runs {name}", "compile it again: scons --prebuilt=force")
    return max(filter(None, (each.measured for each in own)), key=lambda each: _rank(_largest(each.error)))


def _rank(error: float | None) -> float:
    return float("inf") if error is None else error


def _largest(errors: list[float | None]) -> float | None:
    return max(errors, key=_rank)


def _merged(by_model: dict[str, Measured]) -> Measured:
    """With several models, a slice's name starts with its model's."""
    first, *others = parts = list(by_model.values())
    if not others:
        return first
    return first._replace(
        slices={
            f"{Path(model).stem}/{name}": figures
            for model, measured in by_model.items()
            for name, figures in measured.slices.items()
        },
        error=[_largest(list(errors)) for errors in zip(*(each.error for each in parts), strict=True)],
        milliseconds=[sum(times) for times in zip(*(each.milliseconds for each in parts), strict=True)],
    )
