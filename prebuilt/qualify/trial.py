"""Measures a build on samples, and makes its receipts."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from prebuilt.inputs import onnx
from prebuilt.jobs.job import Job
from prebuilt.jobs.tasks.jits import Measurement
from prebuilt.jobs.tasks.measuring import Measured
from prebuilt.receipts import evidence, receipts
from prebuilt.receipts.receipts import Compared, PilotRun, Receipt
from prebuilt.records import flags
from prebuilt.records.built import Precision
from prebuilt.records.record import Qualification, ReceiptKind, Record
from prebuilt.storage import durable

_PILOT_REPEATS = 3
Measurer = Callable[[Job, Measurement], Measured]  # runs a build, locally or remotely


class Subject(NamedTuple):
    """A build to run."""

    job: Job
    folder: Path  # holds its outputs
    outputs: dict[str, str]  # their digests


class Setup(Protocol):
    """A build, with samples and the right answers to them. Each kind of build has its own."""

    subject: Subject
    samples: receipts.Samples
    shapes: dict[str, list[int]]
    precision: Precision
    compared: Mapping[str, Compared]

    def figures(self) -> Measured:
        """The build's errors. Its times serve only for a report."""

    def round(self, subject: Subject, repeats: int) -> Measured:
        """One round of a pilot, of the build or of its baseline."""


def precision_of(graphs: Iterable[onnx.Model], job: Job) -> Precision:
    """The coarsest that the build computes in."""
    graphs = list(graphs)
    if any(graph.is_quantised for graph in graphs):
        return Precision.INT8
    is_half = flags.is_half(job.declaration.flags) or any(graph.has_float16 for graph in graphs)
    return Precision.FLOAT16 if is_half else Precision.FLOAT32


class Trial(NamedTuple):
    setup: Setup
    record: Record
    asked: Qualification

    def _receipt(self, kind: ReceiptKind, measured: Measured) -> Receipt:
        return Receipt(
            receipts.FORMAT,
            kind,
            evidence.RULES[kind],
            self.record.key,
            self.record.outputs,
            self.setup.samples,
            self.setup.shapes,
            self.setup.precision,
            self.asked.thresholds,
            measured.ran_on,
            measured.slices,
            compared=self.setup.compared,
            twins=measured.twins,
        )

    def agreement(self) -> tuple[Receipt, list[float]]:
        """The receipt, pass or fail, and the step times, which it does not keep."""
        measured = self.setup.figures()
        return self._receipt(ReceiptKind.AGREEMENT, measured), measured.milliseconds

    def pilot(self, baseline: Subject | None, budget_ms: float | None) -> tuple[Receipt, list[float]]:
        """Run candidate, baseline, baseline, candidate, so that a drift in the machine's speed favours neither."""

        def run(subject: Subject) -> Measured:
            return self.setup.round(subject, _PILOT_REPEATS)

        first, released = run(self.setup.subject), None
        if baseline:
            released = _averaged(run(baseline), run(baseline))._replace(outputs=baseline.outputs)
        candidate = _averaged(first, run(self.setup.subject))
        receipt = self._receipt(ReceiptKind.PILOT, first)
        return receipt._replace(candidate=candidate, baseline=released, budget_ms=budget_ms), candidate.milliseconds

    def stage(self, receipt: Receipt, out: Path) -> Record:
        """The record with this receipt pinned, and the receipt's file in `out`."""
        record = receipts.pinned(self.record, receipt)
        durable.write(out / record.receipts[receipt.kind].file, receipts.render(receipt))
        return record._replace(qualification=self.asked) if receipt.kind is ReceiptKind.AGREEMENT else record


def _averaged(first: Measured, second: Measured) -> PilotRun:
    pairs = zip(first.milliseconds, second.milliseconds, strict=True)
    milliseconds = [round(statistics.fmean(pair), 5) for pair in pairs]
    return PilotRun(first.ran_on, milliseconds, first.error, cores=tuple(sorted({*first.cores, *second.cores})))
