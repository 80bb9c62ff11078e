"""PrebuiltCommand: any compile that a shell line makes."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, NamedTuple

from prebuilt.errors import PrebuiltError
from prebuilt.records import recipe
from prebuilt.records.built import Built
from prebuilt.records.recipe import Recipe

if TYPE_CHECKING:
    from prebuilt.children.job import Job
    from prebuilt.tasks.jits import ModelSeen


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

    def run(self, job: Job) -> Built:
        from prebuilt.children import replaying, shell

        job.console.phase(job.name, "running its command")
        with (
            replaying.observing(job) as notes,
            replaying.started(job, job.stage.out, notes) as replay,
            replaying.consulting(job, notes) as consult,
        ):
            shell.run(job, self.command, self.in_place)
            for name in self.outputs:
                hint = " (it must write to $TARGET, or be declared in_place=True)"
                job.require_output(job.stage.out / name, "its command", hint)
            replayed = replay()
            agreed = consult()
        passed = {
            "outputs whole": True,
            REPLAYED: replayed.checked,
            "onnxruntime": replayed.models and all(model.digest in agreed for model in replayed.models),
        }
        built = Built(
            checks=tuple(check for check in passed if passed[check]),
            models={_name_of(model, job): model.shapes for model in replayed.models},
            model_jit=replayed.models[0].place if [model.is_whole for model in replayed.models] == [True] else None,
            unchecked_jits=replayed.unchecked,
            kernels=replayed.kernels,
        )
        if replayed.checked:
            job.console.say(f"{job.name}: replayed {', '.join(map(str, replayed.checked))}")
        for note in built.notes():
            job.console.say(f"{job.name}: warning: {note}")
        return built


def _name_of(model: ModelSeen, job: Job) -> str:
    """Scripts read copies, so the digest tells. One that they rewrote first is known by its inputs."""
    from prebuilt.scan import onnx

    for name, digest in recipe.inputs(job.recipe).items():
        if digest == model.digest:
            return name
    alike = []
    for name in recipe.inputs(job.recipe, recipe.Role.ONNX):
        with contextlib.suppress(PrebuiltError):
            if onnx.read(job.declaration.path(name)).inputs.keys() == model.shapes.keys():
                alike.append(name)
    return alike[0] if len(alike) == 1 else f"a model with the inputs {', '.join(model.shapes)}"


def from_recipe(made_from: Recipe) -> CommandSpec:
    values = tuple(made_from.get("values", ()))
    return CommandSpec(made_from["outputs"], made_from["command"], made_from.get("in_place", False), values)
