"""The steps of a PrebuiltModel: metadata, compile, replay check."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from prebuilt.core import flags, pickles
from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError
from prebuilt.inputs import onnx

if TYPE_CHECKING:
    from prebuilt.jobs.job import Job


def run(job: Job) -> Json:
    source = job.model_copy()
    graph = onnx.read(source, job.declaration.onnx)
    _check_interface(job, graph)
    pickle, metadata = (job.stage.out / name for name in job.declaration.outputs)
    shapes, what = job.recipe.get("input_shapes", {}), f"compiling {job.declaration.onnx}"
    is_builtin = {part: not isinstance(job.recipe[part], str) for part in ("compiler", "metadata")}
    request: Json = {
        "source": source,
        "output": pickle,
        "expected": job.stage.path / "expected.npz" if is_builtin["compiler"] else None,
        "input_shapes": shapes,
        "all_outputs": "all_outputs" in job.recipe,
    }
    job.environment.require_clang()
    if not is_builtin["metadata"]:
        _run_script(job, "metadata", source)
        job.require_output(source.with_name(metadata.name), job.recipe["metadata"]).replace(metadata)
    elif not is_builtin["compiler"]:
        job.child.task(what, "metadata.extract", source=source, output=metadata, input_shapes=shapes)

    with job.child.started("the replay check", "replay.replay", metadata=metadata, **request) as replay:
        if is_builtin["compiler"]:
            extract = metadata if is_builtin["metadata"] else None
            counts = job.child.task(what, "compiler.compile_model", metadata=extract, **request)
            job.console.say(
                f"{job.name}: {counts['kernels']} kernels; {counts['lowered']} lowered, set-up kernels included"
            )
        else:
            _run_script(job, "compiler", source, pickle)
            job.require_output(pickle, job.recipe["compiler"])
        replay()
    if job.environment.target == "QCOM" and pickles.target_of([str(pickle)]) == flags.IR3:
        raise PrebuiltError(
            "tinygrad fell back to Mesa's compiler, whose pickles DEV=QCOM cannot run; "
            "repair Qualcomm's compiler library, or choose profile='qcom-ir3'"
        )
    return {"checks": ["replay"], "input_types": {name: value.dtype for name, value in graph.inputs.items()}}


def _check_interface(job: Job, graph: onnx.Model) -> None:
    onnx.as_called(graph.inputs, job.recipe.get("input_shapes", {}), job.declaration.onnx)
    if len(graph.outputs) > 1 and "all_outputs" not in job.recipe:
        job.console.say(
            f"{job.name} has {len(graph.outputs)} outputs, and openpilot's contract returns the first, "
            f"{next(iter(graph.outputs))}; outputs='all' returns all by name"
        )


def _run_script(job: Job, part: str, *arguments: Path) -> None:
    script = job.recipe[part]
    job.console.phase(job.name, f"running {os.path.basename(script)}")
    job.child.run(script, [sys.executable, job.declaration.path(script), *arguments])
