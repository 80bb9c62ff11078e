"""PrebuiltCommand: any compile that a shell line makes."""

from __future__ import annotations

from typing import NamedTuple

from prebuilt.records import recipe
from prebuilt.records.recipe import Recipe

REPLAYED = "replay"  # its name in a record's list of checks


class CommandSpec(NamedTuple):
    outputs: list[str]
    command: str  # with the markers of prebuilt.protocol in place of this machine's folders
    in_place: bool = False
    values: tuple[str, ...] = ()  # of the SConscript's Value sources
    in_parent: bool = False  # it writes, and reads its sibling builds, in the folder above its own

    @property
    def is_shipped(self) -> bool:
        return not all(name.endswith(".onnx") for name in self.outputs)

    def to_recipe(self) -> Recipe:
        options = Recipe(outputs=self.outputs, in_place=self.in_place, values=list(self.values))
        return recipe.without_options_off(options | {"in_parent": self.in_parent}) | {"command": self.command}

    def upgraded(self) -> CommandSpec:
        return self


def from_recipe(made_from: Recipe) -> CommandSpec:
    in_place, in_parent = made_from.get("in_place", False), made_from.get("in_parent", False)
    values = tuple(made_from.get("values", ()))
    return CommandSpec(made_from["outputs"], made_from["command"], in_place, values, in_parent)
