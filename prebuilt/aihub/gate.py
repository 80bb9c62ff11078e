"""The samples of an INT8 or AI Hub build, and the agreement gate over its outputs."""

import tempfile
from pathlib import Path

from prebuilt.core import agreement, recipe
from prebuilt.core.documents import Json
from prebuilt.inputs import onnx
from prebuilt.jobs.job import Job
from prebuilt.jobs.qualification import Disagreement, model_digest


class Gate:
    def __init__(self, job: Job, settings: Json) -> None:
        self.job, self.settings = job, settings
        self.source = job.model_copy()
        self.graph = onnx.read(self.source, job.declaration.onnx)
        shapes = {name: shape for name, (shape, _) in settings.get("input_specs", {}).items()}
        self.interface = onnx.as_called(self.graph.inputs, shapes, job.declaration.onnx)

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.job.stage.path))

    def samples(self, name: str | None, with_reference: bool) -> Json:
        """With no name, synthetic ones."""
        prepared: Json = self.job.helper.task(
            "reading the samples",
            "reference.prepare",
            samples_path=name and self.job.declaration.path(name),
            interface=self.interface,
            source=self.source,
            metadata=None,
            model_digest=model_digest(self.job.recipe) if with_reference else None,
            scratch=self.scratch(),
            input_name=self.settings.get("input_name"),
        )
        return prepared

    def judge(self, prepared: Json, actual: Json, precision: str) -> tuple[Json, str]:
        """What the record says of a pass, and its table. `actual` is outputs laid out as a reference is."""
        figures = self.job.helper.task(
            "comparing", "reference.compare", source=self.source, prepared=prepared, actual=actual
        )
        count, thresholds = prepared["count"], self.settings.get("thresholds", {})
        measured = {"samples": {"count": count}, "slices": figures, "thresholds": thresholds, "precision": precision}
        if faults := agreement.faults(measured):
            raise Disagreement(measured, faults)
        rows = agreement.rows(measured)
        worst = {row.name: recipe.without_defaults({"error": row.error, "cosine": row.cosine}) for row in rows}
        summary = {"rule": agreement.RULE, "precision": precision, "count": count, "synthetic": prepared["synthetic"]}
        return summary | {"worst": worst}, agreement.table(rows)
