"""The kinds of build. Each is a module with a spec: its part of the recipe as a typed value."""

from __future__ import annotations

import importlib
from typing import NamedTuple, Protocol

from prebuilt.records.recipe import Recipe

# The part of a recipe that marks each kind, and the module whose `from_recipe` reads it.
_KINDS = {"compiler": "model", "command": "command", "quantize": "quantize", "aihub": "aihub"}


class Spec(Protocol):
    @property
    def outputs(self) -> list[str]: ...

    @property
    def is_shipped(self) -> bool:
        """False for an intermediate file, such as a generated ONNX model, which a release leaves out."""

    def to_recipe(self) -> Recipe:
        """The outputs, and the parts that this kind owns."""

    def upgraded(self) -> Spec:
        """The same spec, with the current versions of the built-in tools."""


class Pinned(NamedTuple):
    """The spec of files that were adopted with no source, so that we cannot make them again."""

    outputs: list[str]
    is_shipped: bool = True

    def to_recipe(self) -> Recipe:
        return Recipe(outputs=self.outputs)

    def upgraded(self) -> Spec:
        return self


def spec_of(recipe: Recipe) -> Spec:
    """The one place that tells a recipe's kind."""
    for part, module in _KINDS.items():
        if part in recipe:
            spec: Spec = importlib.import_module(f"{__name__}.{module}").from_recipe(recipe)
            return spec
    return Pinned(recipe["outputs"])
