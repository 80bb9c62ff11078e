"""The trial of a PrebuiltCommand: each ONNX model that it runs is compared at that model's own inputs and outputs."""

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path

from prebuilt.errors import PrebuiltError
from prebuilt.inputs import onnx, sample_manifest
from prebuilt.jobs.tasks.jits import OUTPUTS, ModelSamples, Rerun, Time
from prebuilt.jobs.tasks.measuring import Measured
from prebuilt.jobs.tasks.samples import PREPARE, Measure, Prepare
from prebuilt.qualify.trial import Measurer, Subject, precision_of
from prebuilt.receipts import receipts
from prebuilt.receipts.receipts import Compared
from prebuilt.records import recipe
from prebuilt.records.built import Place
from prebuilt.storage import files
from prebuilt.storage.digests import Digests

Shapes = Mapping[str, tuple[int, ...]]


class CommandSetup:
    """With `jit`, the samples are run through that saved JIT.

    Otherwise they go through the script's own OnnxRunners.
    """

    def __init__(
        self, subject: Subject, models: Mapping[str, Shapes], jit: Place | None, samples: str | None, measure: Measurer
    ) -> None:
        self.subject, self.jit, self.measure = subject, jit, measure
        graphs = {name: self._graph(name) for name in models}
        self.precision = precision_of(graphs.values(), subject.job)
        self.compared: Mapping[str, Compared] = dict.fromkeys(models, Compared.SAVED_JIT if jit else Compared.RUNNER)
        self.shapes: dict[str, list[int]] = {}
        self.models: dict[str, ModelSamples] = {}
        for name, graph in graphs.items():
            fed = {each: list(shape) for each, shape in models[name].items() if each in graph.inputs}
            interface = onnx.as_called(graph.inputs, fed, name)
            prefix = f"{Path(name).stem}/" if len(models) > 1 else ""
            self.shapes |= {prefix + each: list(value.shape) for each, value in interface.items()}
            self.models[name] = self._prepared(name, interface, samples)
        prepared = self.models[name].prepared  # all the models' samples come from one source
        digest = sample_manifest.identity(samples, Digests())
        self.samples = receipts.Samples(str(digest), len(prepared.order), prepared.synthetic)

    def _graph(self, name: str) -> onnx.Model:
        job = self.subject.job
        if name not in recipe.inputs(job.recipe):
            raise PrebuiltError(f"its script runs {name}, which none of its sources is", "name that ONNX file as one")
        if not files.exists(path := job.declaration.path(name)):
            raise PrebuiltError(f"{name} is not here, and a command is measured against it", "qualify in a source tree")
        return onnx.read(path, name)

    def _prepared(self, name: str, interface: dict[str, onnx.Value], samples: str | None) -> ModelSamples:
        job = self.subject.job
        scratch, source = Path(tempfile.mkdtemp(dir=job.stage.path)), Path(job.declaration.path(name))
        if (parts := files.parts(source)) != [str(source)]:
            files.join(parts, source := scratch / source.name)
        digest = recipe.inputs(job.recipe)[name]
        # Saved reference outputs are tied to a model's external weights too.
        whole = sample_manifest.model_digest([digest, *recipe.inputs(job.recipe, recipe.Role.EXTERNAL).values()])
        request = Prepare(samples, interface, source, scratch, whole)
        prepared = job.helper.task(f"reading the samples for {name}", PREPARE, request)
        return ModelSamples(digest, job.helper.task(f"reading {name}", OUTPUTS, source), prepared)

    @functools.cached_property
    def _rerun(self) -> Measured:
        return self.measure(self.subject.job, Rerun(self.subject.folder, self.models))

    def figures(self) -> Measured:
        return self.round(self.subject, 1) if self.jit else self._rerun

    def round(self, subject: Subject, repeats: int) -> Measured:
        is_baseline = subject is not self.subject
        if self.jit:
            (model,) = self.models.values()
            pickle = _output(subject, self.jit.file)
            request = Measure(pickle, model.outputs, model.prepared, repeats, is_baseline, self.jit.within)
            return self.measure(subject.job, request)
        for step in self._rerun.steps:
            _output(subject, step.place.file)
        timed = self.measure(subject.job, Time(subject.folder, self._rerun.steps, self.samples.count, repeats))
        # A release has no ONNX file to run its script on, so a baseline is only timed.
        return timed if is_baseline else timed._replace(slices=self._rerun.slices, error=self._rerun.error)


def _output(subject: Subject, name: str) -> Path:
    if name not in subject.outputs:
        raise PrebuiltError(f"the baseline has no {name}", "name another, or use a latency budget instead: --budget-ms")
    return subject.folder / name
