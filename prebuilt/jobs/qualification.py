"""Measures a build on samples, and makes its receipts."""

import os
import statistics
import tempfile
from pathlib import Path

from prebuilt.core import agreement, durable, files, receipts, recipe, sample_manifest
from prebuilt.core.check_file import Record
from prebuilt.core.digests import Digests
from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError
from prebuilt.inputs import onnx
from prebuilt.inputs.evidence import samples_path
from prebuilt.jobs.job import Job

_PILOT_REPEATS = 3


class Disagreement(PrebuiltError):
    def __init__(self, receipt: Json, faults: list[str]) -> None:
        count = receipt["samples"]["count"]
        rows = agreement.rows(receipt)
        if any(faults[0].startswith(f"{row.name}: ") for row in rows):
            text = (
                f"it does not agree with the reference on {count} samples\n{agreement.table(rows)}\n"
                "find the cause, or if these errors are acceptable set thresholds= for those slices"
            )
        else:
            text = f"{faults[0]}; change samples= or thresholds="
        super().__init__(text)
        self.receipt = receipt


def model_digest(made_from: recipe.Recipe) -> str:
    return sample_manifest.model_digest(list(recipe.inputs(made_from, "onnx", "external").values()))


class Trial:
    """A build's outputs, in `folder`, with samples and the right answers to them."""

    def __init__(self, job: Job, record: Record, folder: files.StrPath, demand: Json) -> None:
        self.job, self.record, self.folder, self.demand = job, record, folder, demand
        declaration = job.declaration
        if not record.ours:
            raise PrebuiltError("an old record cannot hold a receipt; run prebuilt adopt first")
        try:
            graph = onnx.read(declaration.path(declaration.onnx))
            self.source: Path | None = job.model_copy()
        except (PrebuiltError, FileNotFoundError):  # a release, or still in Git LFS: saved references may do
            graph, self.source = None, None
        is_half = declaration.flags.get("FLOAT16", "0") != "0" or (graph and graph.has_float16)
        previous = record.receipts.get(receipts.AGREEMENT, {}).get("precision", "float32")
        self.precision = (
            "float16" if is_half else "int8" if graph and graph.is_quantised else "float32" if graph else previous
        )

        listed = graph.inputs if graph else self._recorded_inputs()
        self.interface = onnx.as_called(listed, record.recipe.get("input_shapes", {}))
        samples = samples_path(declaration, demand)
        self.samples_digest = sample_manifest.identity(samples, Digests())
        self.prepared = job.helper.task(
            "reading the samples",
            "reference.prepare",
            samples_path=samples,
            interface=self.interface,
            source=self.source,
            metadata=os.path.join(folder, declaration.outputs[1]),
            model_digest=model_digest(record.recipe),
            scratch=tempfile.mkdtemp(dir=job.stage.path),
        )

    def _recorded_inputs(self) -> dict[str, onnx.Value]:
        metadata = os.path.join(self.folder, self.job.declaration.outputs[1])
        shapes = self.job.helper.task("reading the metadata", "loading.input_shapes", metadata=metadata)
        return {
            name: onnx.Value(dtype, tuple(shapes[name])) for name, dtype in self.record.built["input_types"].items()
        }

    def _receipt(self, kind: str, measured: Json, **more: object) -> Json:
        samples = {"digest": self.samples_digest, **{part: self.prepared[part] for part in ("count", "synthetic")}}
        common = {
            "samples": samples,
            "shapes": {name: list(value.shape) for name, value in self.interface.items()},
            "precision": self.precision,
            "thresholds": self.demand.get("thresholds", {}),
            "ran_on": measured["ran_on"],
            "slices": measured["slices"],
        }
        return receipts.new(kind, self.record, common | more)

    def agreement(self) -> Json:
        """Raises Disagreement unless it passes. `milliseconds` is for a report, and is not saved."""
        measured = self.job.measure(str(self.folder), self.prepared, 1, is_baseline=False)
        receipt = self._receipt(receipts.AGREEMENT, measured, milliseconds=measured["milliseconds"])
        if faults := agreement.faults(receipt):
            raise Disagreement(receipt, faults)
        return receipt

    def pilot(self, baseline: tuple[Job, Record] | None, budget_ms: float | None) -> Json:
        """Candidate, baseline, baseline, candidate: a machine that warms up or slows down favours neither."""
        jobs = {"candidate": self.job} | ({"baseline": baseline[0]} if baseline else {})

        def measure(side: str) -> Json:
            return jobs[side].measure(jobs[side].declaration.folder, self.prepared, _PILOT_REPEATS, side == "baseline")

        first = {side: measure(side) for side in jobs}
        runs: Json = {}
        for side in reversed(jobs):
            again = measure(side)["milliseconds"]
            times = [round(statistics.fmean(pair), 5) for pair in zip(first[side]["milliseconds"], again, strict=True)]
            runs[side] = {"ran_on": first[side]["ran_on"], "error": first[side]["error"], "milliseconds": times}
        if baseline:
            runs["baseline"]["outputs"] = baseline[1].outputs
        return self._receipt(
            receipts.PILOT, first["candidate"], **runs, **({"budget_ms": budget_ms} if budget_ms else {})
        )


def stage_receipt(record: Record, receipt: Json, demand: Json, out: Path) -> Record:
    """The record with this receipt pinned, and the receipt's file in `out`."""
    receipt = {part: value for part, value in receipt.items() if part != "milliseconds"}
    record = receipts.pinned(record, receipt)
    durable.write(out / record.receipts[receipt["kind"]]["file"], receipts.render(receipt))
    if receipt["kind"] == receipts.AGREEMENT:
        return record._replace(ours=record.ours | {"qualification": demand})
    return record


def qualify_staged(job: Job, record: Record, demand: Json) -> Record:
    return stage_receipt(record, Trial(job, record, job.stage.out, demand).agreement(), demand, job.stage.out)
