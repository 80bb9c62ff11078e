"""PrebuiltQuantize: a static INT8 QDQ model, made locally by onnxruntime and compared with the float one."""

from __future__ import annotations

from typing import NamedTuple

from prebuilt.errors import UsageError
from prebuilt.kinds.derived import Derived, Keywords, Sampling, sampling_from
from prebuilt.records.recipe import Recipe
from prebuilt.storage import documents, typed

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
