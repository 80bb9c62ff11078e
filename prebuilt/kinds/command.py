"""PrebuiltCommand: any compile that a shell line makes."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from prebuilt.records import recipe
from prebuilt.records.built import Built
from prebuilt.records.recipe import Recipe

if TYPE_CHECKING:
    from prebuilt.children.job import Job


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

    def run(self, job: Job) -> Built:
        from prebuilt.children import shell

        job.console.phase(job.name, "running its command")
        shell.run(job, self.command, self.in_place)
        for name in self.outputs:
            hint = " (it must write to $TARGET, or be declared in_place=True)"
            job.require_output(job.stage.out / name, "its command", hint)
        return Built(checks=("outputs whole",))


def from_recipe(made_from: Recipe) -> CommandSpec:
    values = tuple(made_from.get("values", ()))
    return CommandSpec(made_from["outputs"], made_from["command"], made_from.get("in_place", False), values)
