"""Wraps a script's OnnxRunners. They get the mending and the messages that a PrebuiltModel gets, and are observed.

It steps in only where tinygrad would misread the file or fail. The script may add operators of its own, or hold an
input constant, so most checks of the graph only explain a failure.
"""

import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from prebuilt.errors import prefixed
from prebuilt.internals import onnx_runner
from prebuilt.internals.patching import Patches
from prebuilt.jobs.tasks.misfits import Check
from prebuilt.onnx import onnx_graph, onnx_storage
from prebuilt.storage import digests
from prebuilt.worker.check import onnx_checks
from prebuilt.worker.doing_without import if_it_fits
from prebuilt.worker.inject.jits.observer import Observer
from prebuilt.worker.settings import SETTINGS


class _Origin(NamedTuple):
    source: Path | None = None  # as tinygrad read it; None if that was no file
    digest: str = ""  # of the script's file, which may be a copy that is soon gone


def wrap(observer: Observer, module: Any) -> None:
    origins: weakref.WeakKeyDictionary[Any, _Origin] = weakref.WeakKeyDictionary()

    def make(initialise: Any, runner: Any, model_path: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(model_path, str | os.PathLike):
            initialise(runner, model_path, *args, **kwargs)
            origins[runner] = _Origin()
            return
        path = Path(model_path)
        with prefixed(path.name):
            source = onnx_storage.mended(path, Path(SETTINGS.scratch, f"mended-{os.urandom(6).hex()}"), {})
            try:
                initialise(runner, model_path if source == path else source, *args, **kwargs)
            except Exception:
                onnx_checks.check_file(source)
                raise
            with if_it_fits(Check.FIXED_ARGUMENTS):
                if onnx_runner.has_branches(runner):  # check now, since replay may never take the faulty branch
                    onnx_checks.check_fixed_arguments(onnx_graph.read(source))
        onnx_runner.let_unnamed_dimensions_differ(runner)
        origins[runner] = _Origin(source, digests.of_bytes([path]))

    def run(call: Any, runner: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        origin = origins.get(runner)  # None for an If's branch, which is a runner that we did not see made
        try:
            outputs = call(runner, inputs, *args, **kwargs)
        except Exception as error:
            if origin and origin.source and origin.source.exists():
                with prefixed(origin.source.name):
                    onnx_checks.explain(onnx_checks.check_file(origin.source), error, runner)
            raise
        if origin:
            observer.note_model(runner, origin.digest, inputs, outputs)
        return outputs

    if hasattr(module, "OnnxRunner"):
        patches = Patches()
        patches.wrap(module.OnnxRunner, "__init__", make)
        patches.wrap(module.OnnxRunner, "__call__", run)
