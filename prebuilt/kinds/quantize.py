"""PrebuiltQuantize: a static INT8 QDQ model, made here by onnxruntime and held to the float one."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from prebuilt.errors import UsageError
from prebuilt.kinds.derived import Derived, Keywords, Sampling, sampling_from
from prebuilt.records.built import Built, Precision
from prebuilt.records.recipe import Recipe
from prebuilt.storage import documents, typed

if TYPE_CHECKING:
    from prebuilt.children.job import Job

QUANTIZER_VERSION = 1  # raise it when the output changes


class QuantizeSpec(NamedTuple):
    model: str
    sampling: Sampling
    version: int

    @property
    def outputs(self) -> list[str]:
        return [self.model]

    @property
    def is_shipped(self) -> bool:
        return False

    def to_recipe(self) -> Recipe:
        return Recipe(outputs=self.outputs, quantize=typed.to_json(self.sampling) | {"version": self.version})

    def upgraded(self) -> QuantizeSpec:
        return self._replace(version=QUANTIZER_VERSION)

    def run(self, job: Job) -> Built:
        from prebuilt.children import toolchain
        from prebuilt.qualify.comparison import Original
        from prebuilt.tasks.samples import COMPUTE, QUANTIZE, Compute, Quantize

        sampling, output = self.sampling, job.stage.out / self.model
        original = Original(job, sampling.shapes, sampling.input_name)
        calibration = judged_on = original.samples(sampling.calibration, with_reference=not sampling.samples)
        if sampling.samples:
            judged_on = original.samples(sampling.samples, with_reference=True)
        else:
            job.console.say(
                f"{job.name}: judged on its calibration samples, which flatters it; name others with samples"
            )
        job.helper.task("quantising", QUANTIZE, Quantize(original.source, calibration, output))
        request = Compute(output, judged_on.inputs.folder, original.scratch())
        actual = job.helper.task("running the INT8 model", COMPUTE, request)
        return Built(
            checks=("agreement",),
            agreement=original.require_agreement(judged_on, actual, Precision.INT8, sampling.thresholds),
            others={"onnxruntime": toolchain.version_of("onnxruntime")},
        )


def from_keywords(stem: str, given: Keywords) -> Derived:
    if not (sampling := sampling_from(given)).calibration:
        raise UsageError("INT8 needs calibration samples", "name a set, or .npz files, with calibration")
    return Derived(f"{stem}_quantize", QuantizeSpec(f"{stem}_int8.onnx", sampling, QUANTIZER_VERSION), sampling)


def from_recipe(made_from: Recipe) -> QuantizeSpec:
    settings, place = made_from["quantize"], f"the recipe of {', '.join(made_from['outputs'])}"
    if len(made_from["outputs"]) != 1:
        raise UsageError(f"{place} is not an INT8 model's", documents.RESTORE)
    version = typed.parse(int, settings.get("version"), place, "version")
    return QuantizeSpec(made_from["outputs"][0], typed.parse(Sampling, settings, place), version)
