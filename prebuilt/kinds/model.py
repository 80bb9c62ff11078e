"""PrebuiltModel: an ONNX file, compiled to a pickled JIT and its metadata."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from prebuilt.errors import PrebuiltError, UsageError
from prebuilt.records import flags, recipe
from prebuilt.records.built import Built
from prebuilt.records.recipe import Recipe
from prebuilt.storage import documents

if TYPE_CHECKING:
    from pathlib import Path

    from prebuilt.children.job import Job

# Raise one when its output changes. Upgrading the plugin must not otherwise make pickles stale.
COMPILER_VERSION = 1
EXTRACTOR_VERSION = 1


class ModelSpec(NamedTuple):
    pickle: str
    metadata: str
    compiler: int | str  # the built-in one's version, or the name of the host's script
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

    def run(self, job: Job) -> Built:
        from prebuilt.scan import onnx
        from prebuilt.storage import pickles
        from prebuilt.tasks import compiling

        source, what = job.model_copy(), f"compiling {job.declaration.onnx}"
        graph = onnx.read(source, job.declaration.onnx)
        onnx.as_called(graph.inputs, self.input_shapes, job.declaration.onnx)
        if len(graph.outputs) > 1 and not self.all_outputs:
            job.console.say(
                f"{job.name} has {len(graph.outputs)} outputs, and openpilot's contract returns the first, "
                f"{next(iter(graph.outputs))}; outputs='all' returns all by name"
            )
        job.environment.require_clang()
        pickle, metadata = job.stage.out / self.pickle, job.stage.out / self.metadata
        expected = None if isinstance(self.compiler, str) else job.stage.path / "expected.npz"
        model = compiling.Model(source, pickle, metadata, self.input_shapes, self.all_outputs, expected)

        if isinstance(self.extractor, str):
            _run_script(job, self.extractor, source)
            job.require_output(source.with_name(self.metadata), self.extractor).replace(metadata)
        elif isinstance(self.compiler, str):
            job.child.task(what, compiling.EXTRACT, compiling.Extract(source, metadata, self.input_shapes))
        with job.child.started("the replay check", compiling.REPLAY, model) as replay:
            if isinstance(self.compiler, str):
                _run_script(job, self.compiler, source, pickle)
                job.require_output(pickle, self.compiler)
            else:
                request = compiling.Compile(model, writes_metadata=not isinstance(self.extractor, str))
                kernels, lowered = job.child.task(what, compiling.COMPILE, request)
                job.console.say(f"{job.name}: {kernels} kernels; {lowered} lowered, set-up kernels included")
            replay()
        if job.environment.target == "QCOM" and pickles.target_of([str(pickle)]) == flags.IR3:
            raise PrebuiltError(
                "tinygrad fell back to Mesa's compiler, whose pickles DEV=QCOM cannot run",
                "repair Qualcomm's compiler library, or choose profile='qcom-ir3'",
            )
        return Built(checks=("replay",), input_types={name: value.dtype for name, value in graph.inputs.items()})


def from_recipe(made_from: Recipe) -> ModelSpec:
    if len(outputs := made_from["outputs"]) != 2 or "metadata" not in made_from:
        raise UsageError(f"the recipe of {', '.join(outputs)} is not a whole model's", documents.RESTORE)
    pickle, metadata = outputs
    shapes, all_outputs = made_from.get("input_shapes", {}), made_from.get("all_outputs", False)
    return ModelSpec(pickle, metadata, made_from["compiler"], made_from["metadata"], shapes, all_outputs)


def _run_script(job: Job, script: str, *arguments: Path) -> None:
    job.console.phase(job.name, f"running {os.path.basename(script)}")
    job.child.run(script, [sys.executable, job.declaration.path(script), *arguments])
