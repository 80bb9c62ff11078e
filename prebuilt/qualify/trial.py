"""Measures a build on samples, and makes its receipts."""

import statistics
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from prebuilt.children.job import Job
from prebuilt.errors import PrebuiltError
from prebuilt.qualify import evidence, receipts
from prebuilt.qualify.receipts import Receipt, Run
from prebuilt.records.built import Precision
from prebuilt.records.record import Qualification, ReceiptKind, Record
from prebuilt.scan import onnx, sample_manifest
from prebuilt.storage import durable
from prebuilt.storage.digests import Digests
from prebuilt.tasks.loading import INPUT_SHAPES
from prebuilt.tasks.measuring import Measured
from prebuilt.tasks.samples import PREPARE, Measure, Prepare

_PILOT_REPEATS = 3


class Subject(NamedTuple):
    """A build to run."""

    job: Job
    pickle: Path
    metadata: Path
    input_shapes: Mapping[str, list[int]]
    outputs: dict[str, str]  # their digests


class Trial:
    """A build, with samples and the right answers to them. `measure` runs a build, here or far."""

    def __init__(
        self, subject: Subject, record: Record, asked: Qualification, measure: Callable[[Job, Measure], Measured]
    ) -> None:
        self.subject, self.record, self.asked, self.measure = subject, record, asked, measure
        job, declaration = subject.job, subject.job.declaration
        try:
            graph, source = onnx.read(declaration.path(declaration.onnx)), job.model_copy()
        except (PrebuiltError, FileNotFoundError):  # a release, or still in Git LFS: saved references may do
            graph, source = None, None
        self.precision = self._precision(graph)
        self.interface = onnx.as_called(graph.inputs if graph else self._recorded_inputs(), subject.input_shapes)
        samples, scratch = evidence.samples_path(declaration, asked), Path(tempfile.mkdtemp(dir=job.stage.path))
        digest = sample_manifest.identity(samples, Digests())
        request = Prepare(samples, self.interface, source, scratch, job.model_digest, subject.metadata)
        self.prepared = job.helper.task("reading the samples", PREPARE, request)
        self.samples = receipts.Samples(str(digest), len(self.prepared.order), self.prepared.synthetic)

    def _precision(self, graph: onnx.Model | None) -> Precision:
        """The coarsest that the build computes in."""
        earlier = self.record.receipts.get(ReceiptKind.AGREEMENT)
        if graph.is_quantised if graph else earlier and earlier.precision == Precision.INT8:
            return Precision.INT8
        if graph.has_float16 if graph else earlier and earlier.precision == Precision.FLOAT16:
            return Precision.FLOAT16
        return Precision.FLOAT32 if self.subject.job.declaration.flags.get("FLOAT16", "0") == "0" else Precision.FLOAT16

    def _recorded_inputs(self) -> dict[str, onnx.Value]:
        shapes = self.subject.job.helper.task("reading the metadata", INPUT_SHAPES, self.subject.metadata)
        return {name: onnx.Value(dtype, tuple(shapes[name])) for name, dtype in self.record.built.input_types.items()}

    def _receipt(self, kind: ReceiptKind, measured: Measured) -> Receipt:
        return Receipt(
            receipts.FORMAT,
            kind,
            evidence.RULES[kind],
            self.record.key,
            self.record.outputs,
            self.samples,
            {name: list(value.shape) for name, value in self.interface.items()},
            self.precision,
            self.asked.thresholds,
            measured.ran_on,
            measured.slices,
        )

    def _run(self, subject: Subject, repeats: int) -> Measured:
        request = Measure(subject.pickle, subject.metadata, self.prepared, repeats, subject is not self.subject)
        return self.measure(subject.job, request)

    def agreement(self) -> tuple[Receipt, list[float]]:
        """The receipt, pass or fail, and the step times, which it does not keep."""
        measured = self._run(self.subject, 1)
        return self._receipt(ReceiptKind.AGREEMENT, measured), measured.milliseconds

    def pilot(self, baseline: Subject | None, budget_ms: float | None) -> tuple[Receipt, list[float]]:
        """Candidate, baseline, baseline, candidate: a machine that warms up or slows down favours neither."""
        first, released = self._run(self.subject, _PILOT_REPEATS), None
        if baseline:
            rounds = self._run(baseline, _PILOT_REPEATS), self._run(baseline, _PILOT_REPEATS)
            released = _averaged(*rounds)._replace(outputs=baseline.outputs)
        candidate = _averaged(first, self._run(self.subject, _PILOT_REPEATS))
        receipt = self._receipt(ReceiptKind.PILOT, first)
        return receipt._replace(candidate=candidate, baseline=released, budget_ms=budget_ms), candidate.milliseconds

    def stage(self, receipt: Receipt, out: Path) -> Record:
        """The record with this receipt pinned, and the receipt's file in `out`."""
        record = receipts.pinned(self.record, receipt)
        durable.write(out / record.receipts[receipt.kind].file, receipts.render(receipt))
        return record._replace(qualification=self.asked) if receipt.kind is ReceiptKind.AGREEMENT else record


def _averaged(first: Measured, second: Measured) -> Run:
    pairs = zip(first.milliseconds, second.milliseconds, strict=True)
    return Run(first.ran_on, [round(statistics.fmean(pair), 5) for pair in pairs], first.error)
