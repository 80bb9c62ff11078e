"""PrebuiltModel: an ONNX file, compiled to a pickled JIT and its metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from prebuilt.errors import UsageError
from prebuilt.records import recipe
from prebuilt.records.recipe import Recipe
from prebuilt.storage import documents

# Raise a version only when that tool's output changes, since it makes users' pickles stale.
COMPILER_VERSION = 1
EXTRACTOR_VERSION = 1


class ModelSpec(NamedTuple):
    pickle: str
    metadata: str
    compiler: int | str  # the built-in one's version, or the name of the fork's script
    extractor: int | str  # the same, for the metadata
    input_shapes: Mapping[str, list[int]] = {}
    all_outputs: bool = False

    @staticmethod
    def named(name: str, compiler: str | None = None, extractor: str | None = None) -> ModelSpec:
        outputs = f"{name}_tinygrad.pkl", f"{name}_metadata.pkl"
        return ModelSpec(*outputs, compiler or COMPILER_VERSION, extractor or EXTRACTOR_VERSION)

    @property
    def outputs(self) -> list[str]:
        return [self.pickle, self.metadata]

    @property
    def is_shipped(self) -> bool:
        return True

    def to_recipe(self) -> Recipe:
        return recipe.without_options_off(
            Recipe(
                outputs=self.outputs,
                compiler=self.compiler,
                metadata=self.extractor,
                input_shapes=dict(self.input_shapes),
                all_outputs=self.all_outputs,
            )
        )

    def upgraded(self) -> ModelSpec:
        return self._replace(
            compiler=self.compiler if isinstance(self.compiler, str) else COMPILER_VERSION,
            extractor=self.extractor if isinstance(self.extractor, str) else EXTRACTOR_VERSION,
        )


def from_recipe(made_from: Recipe) -> ModelSpec:
    if len(outputs := made_from["outputs"]) != 2 or "metadata" not in made_from:
        raise UsageError(f"the recipe of {', '.join(outputs)} is not a whole model's", documents.RESTORE)
    pickle, metadata = outputs
    shapes, all_outputs = made_from.get("input_shapes", {}), made_from.get("all_outputs", False)
    return ModelSpec(pickle, metadata, made_from["compiler"], made_from["metadata"], shapes, all_outputs)
