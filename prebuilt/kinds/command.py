"""PrebuiltCommand: any compile that a shell line makes."""

from __future__ import annotations

from typing import NamedTuple

from prebuilt.records import recipe
from prebuilt.records.recipe import Recipe

REPLAYED = "replay"  # among a record's checks


class CommandSpec(NamedTuple):
    outputs: list[str]
    command: str  # with the markers of prebuilt.protocol in place of this machine's folders
    in_place: bool = False
    values: tuple[str, ...] = ()  # of the SConscript's Value sources

    @property
    def is_shipped(self) -> bool:
        return not all(name.endswith(".onnx") for name in self.outputs)

    def to_recipe(self) -> Recipe:
        options = Recipe(outputs=self.outputs, in_place=self.in_place, values=list(self.values))
        return recipe.without_options_off(options) | {"command": self.command}

    def upgraded(self) -> CommandSpec:
        return self


def from_recipe(made_from: Recipe) -> CommandSpec:
    values = tuple(made_from.get("values", ()))
    return CommandSpec(made_from["outputs"], made_from["command"], made_from.get("in_place", False), values)
