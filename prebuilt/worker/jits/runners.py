"""Gives a sample set to the OnnxRunners of a script that has ended, as its saved JITs called them."""

import json
import os
import traceback
from pathlib import Path
from typing import Any

from tinygrad import Context, TinyJit

from prebuilt.errors import PrebuiltError
from prebuilt.qualify import rows
from prebuilt.storage import typed
from prebuilt.tasks.jits import MEASURED, ModelSamples, Rerun, RunnerMeasured
from prebuilt.tasks.measuring import Measured
from prebuilt.worker import measuring, model, progress
from prebuilt.worker.jits import references
from prebuilt.worker.jits.observer import ModelRun, Observer
from prebuilt.worker.runner import Runner


def measure(observer: Observer, request_path: Path) -> None:
    models = typed.parse(Rerun, json.loads(request_path.read_text()), request_path).models
    runs = {id(run.runner): run for seen in observer.pickled for run in seen.models}
    for number, run in enumerate(runs.values()):
        for name in _names_of(run, models):
            progress.phase(f"running {os.path.basename(name)} on the samples")
            try:
                result = RunnerMeasured(name, _measured(run, models[name]))
            except Exception as error:
                traceback.print_exc()
                fault = str(error) if isinstance(error, PrebuiltError) else f"{type(error).__name__}: {error}"
                result = RunnerMeasured(name, fault=fault)
            path = request_path.with_name(f"{os.getpid()}-{number}-{list(models).index(name)}{MEASURED}")
            path.write_text(json.dumps(typed.to_json(result)))


def _names_of(run: ModelRun, models: dict[str, ModelSamples]) -> list[str]:
    """By the file's digest. A model that the script rewrote first is known by its inputs."""
    digest = references.model_of(run).digest
    same = [name for name, each in models.items() if each.digest == digest]
    return same or [name for name, each in models.items() if each.prepared.inputs.arrays.keys() >= run.inputs.keys()]


def _measured(run: ModelRun, samples: ModelSamples) -> Measured:
    def compute(**inputs: Any) -> dict[str, Any]:
        given = {name: each.to(run.inputs[name].device or None) for name, each in inputs.items()}
        outputs = run.runner({name: each.cast(run.inputs[name].dtype) for name, each in given.items()})
        return {name: output.cast("float32").clone() for name, output in outputs.items()}

    prepared, jit = samples.prepared, TinyJit(compute, prune=True)
    first = rows.read(*prepared.inputs, 0)
    with Context(**run.settings):
        for _ in range(2):  # the second call captures
            jit(**model.as_tensors({name: first[name] for name in run.inputs}, dict.fromkeys(run.inputs, "NPY")))
        return measuring.over_samples(Runner(jit, samples.outputs.first), prepared, samples.outputs.cuts)
