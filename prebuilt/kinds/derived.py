"""Shared by INT8 and AI Hub builds, which both make one model from another and compare the two."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from prebuilt.errors import UsageError
from prebuilt.inputs.declaration import Declaration
from prebuilt.kinds import Spec
from prebuilt.receipts import agreement
from prebuilt.records.recipe import Role
from prebuilt.records.record import Thresholds

Keywords = Mapping[str, object]  # from an SConscript, the command line or a TOML file; files by their names in the tree


class Sampling(NamedTuple):
    """The samples that a model is quantised and judged on, and how it takes them."""

    calibration: str = ""
    samples: str = ""
    thresholds: Thresholds = {}
    input_name: str | None = None
    input_specs: Mapping[str, list[list[int] | str]] = {}  # each a shape, then a dtype or ""

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: part for name, spec in self.input_specs.items() for part in spec if isinstance(part, list)}

    @property
    def dtypes(self) -> dict[str, str]:
        return {
            name: part for name, spec in self.input_specs.items() for part in spec if part and isinstance(part, str)
        }


def sampling_from(given: Keywords) -> Sampling:
    return Sampling(
        str(given.get("calibration") or ""),
        str(given.get("samples") or ""),
        agreement.check_thresholds(given.get("thresholds") or {}),
        str(given["input_name"]) if given.get("input_name") else None,
        _input_specs(given.get("input_specs") or {}),
    )


def _input_specs(value: object) -> dict[str, list[list[int] | str]]:
    """Each is a shape, or a shape and a dtype."""
    try:
        if isinstance(value, Mapping):
            pairs = {name: spec if isinstance(spec[0], list | tuple) else (spec, "") for name, spec in value.items()}
            if all(type(size) is int and size > 0 for shape, _ in pairs.values() for size in shape):
                return {name: [list(shape), str(dtype)] for name, (shape, dtype) in pairs.items()}
    except (TypeError, ValueError, LookupError):
        pass
    raise UsageError(f"input_specs must be like {{'image': ((1, 3, 240, 320), 'float32')}}, not {value!r}")


class Derived(NamedTuple):
    name: str  # the record's
    spec: Spec
    sampling: Sampling

    def declaration(self, root: str, folder: str) -> Declaration:
        """The declaration without its ONNX file, whose name depends on whether that is generated."""
        named = dict.fromkeys(filter(None, (self.sampling.calibration, self.sampling.samples)), Role.SAMPLES)
        return Declaration(self.name, root, os.path.realpath(folder), self.spec.to_recipe(), named, chunked=())
