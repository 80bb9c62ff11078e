"""Compares a model that was made by INT8 or AI Hub with the original."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from prebuilt.inputs import onnx
from prebuilt.jobs.job import Job
from prebuilt.jobs.tasks.samples import COMPARE, PREPARE, Compare, Prepare, Prepared, Stacks
from prebuilt.receipts import agreement
from prebuilt.records.built import Agreed, Precision
from prebuilt.records.record import Thresholds


class Original:
    def __init__(self, job: Job, input_shapes: Mapping[str, list[int]], input_name: str | None) -> None:
        self.job, self.input_name = job, input_name
        self.source = job.model_copy()
        self.graph = onnx.read(self.source, job.declaration.onnx)
        self.interface = onnx.as_called(self.graph.inputs, input_shapes, job.declaration.onnx)

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.job.stage.path))

    def samples(self, name: str, with_reference: bool) -> Prepared:
        """Prepare the named samples, or synthetic ones if the name is empty."""
        path = self.job.declaration.path(name) if name else None
        digest = self.job.model_digest if with_reference else None
        request = Prepare(path, self.interface, self.source, self.scratch(), digest, input_name=self.input_name)
        return self.job.helper.task("reading the samples", PREPARE, request)

    def require_agreement(
        self, prepared: Prepared, actual: Stacks, precision: Precision, thresholds: Thresholds
    ) -> Agreed:
        figures = self.job.helper.task("comparing", COMPARE, Compare(self.source, prepared, actual))
        compared = agreement.Comparison(figures, len(prepared.order), precision, thresholds)
        agreement.require(compared)
        rows = agreement.rows(compared)
        self.job.console.say(agreement.table(rows))
        worst = {row.name: {"error": row.error} | ({"cosine": row.cosine} if row.cosine else {}) for row in rows}
        return Agreed(agreement.RULE, precision, compared.samples, prepared.synthetic, worst)
