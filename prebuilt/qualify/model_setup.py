"""The trial of a PrebuiltModel, whose saved JIT takes the samples as they are."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from prebuilt.errors import PrebuiltError
from prebuilt.inputs import onnx, sample_manifest
from prebuilt.jobs.tasks.loading import INPUT_SHAPES
from prebuilt.jobs.tasks.measuring import Measured
from prebuilt.jobs.tasks.samples import PREPARE, Measure, Prepare
from prebuilt.qualify.trial import Measurer, Subject, precision_of
from prebuilt.receipts import receipts
from prebuilt.receipts.receipts import Compared
from prebuilt.records.built import Precision
from prebuilt.records.record import ReceiptKind, Record
from prebuilt.storage.digests import Digests


class ModelSetup:
    def __init__(self, subject: Subject, record: Record, samples: str | None, measure: Measurer) -> None:
        self.subject, self.record, self.measure = subject, record, measure
        job, declaration = subject.job, subject.job.declaration
        try:
            graph, source = onnx.read(declaration.path(declaration.onnx)), job.model_copy()
        except (PrebuiltError, FileNotFoundError):  # absent or still in Git LFS: saved reference outputs may suffice
            graph, source = None, None
        self.precision = precision_of([graph], job) if graph else self._recorded_precision()
        inputs = graph.inputs if graph else self._recorded_inputs()
        interface = onnx.as_called(inputs, job.recipe.get("input_shapes", {}))
        self.shapes = {name: list(value.shape) for name, value in interface.items()}
        self.compared: Mapping[str, Compared] = {declaration.onnx: Compared.SAVED_JIT}
        digest, scratch = sample_manifest.identity(samples, Digests()), Path(tempfile.mkdtemp(dir=job.stage.path))
        request = Prepare(samples, interface, source, scratch, job.model_digest, _files(subject)[1])
        self.prepared = job.helper.task("reading the samples", PREPARE, request)
        self.samples = receipts.Samples(str(digest), len(self.prepared.order), self.prepared.synthetic)

    def _recorded_precision(self) -> Precision:
        earlier = self.record.receipts.get(ReceiptKind.AGREEMENT)
        if earlier and earlier.precision != Precision.FLOAT32:
            return Precision(earlier.precision)
        return precision_of([], self.subject.job)

    def _recorded_inputs(self) -> dict[str, onnx.Value]:
        shapes = self.subject.job.helper.task("reading the metadata", INPUT_SHAPES, _files(self.subject)[1])
        return {name: onnx.Value(dtype, tuple(shapes[name])) for name, dtype in self.record.built.input_types.items()}

    def figures(self) -> Measured:
        return self.round(self.subject, 1)

    def round(self, subject: Subject, repeats: int) -> Measured:
        pickle, metadata = _files(subject)
        return self.measure(subject.job, Measure(pickle, metadata, self.prepared, repeats, subject is not self.subject))


def _files(subject: Subject) -> tuple[Path, Path]:
    pickle, metadata = subject.job.declaration.outputs
    return subject.folder / pickle, subject.folder / metadata
