"""Gives the OnnxRunners of a command's script the mending and the messages that a PrebuiltModel gets.

It steps in only where tinygrad would misread the file or fail. The script may add operators of its own, or hold an
input constant, so most checks of the graph only explain a failure.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prebuilt.errors import PrebuiltError
from prebuilt.onnx import onnx_graph, onnx_storage
from prebuilt.worker.check import onnx_checks
from prebuilt.worker.settings import SETTINGS


class _Sizes(dict[str, int]):
    """The size of each named dimension. `?` is no name: each one may differ."""

    def setdefault(self, name: str, size: int, /) -> int:
        return size if name == "?" else super().setdefault(name, size)


def install(module: Any) -> None:
    runner_class = module.OnnxRunner
    initialise, call = runner_class.__init__, runner_class.__call__
    sources: weakref.WeakKeyDictionary[Any, Path] = weakref.WeakKeyDictionary()

    @functools.wraps(initialise)
    def guarded_init(runner: Any, model_path: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(model_path, str | os.PathLike):
            initialise(runner, model_path, *args, **kwargs)
            return
        path = Path(model_path)
        with _naming(path):
            source = onnx_storage.mended(path, Path(SETTINGS.scratch, f"mended-{os.urandom(6).hex()}"), {})
            try:
                initialise(runner, model_path if source == path else source, *args, **kwargs)
            except Exception:
                onnx_checks.check_file(source)
                raise
            if any(node.op == "If" for node in runner.graph_nodes):  # replay may never take the branch at fault
                onnx_checks.check_fixed_arguments(onnx_graph.read(source))
        runner.variable_dims = _Sizes()
        sources[runner] = source

    @functools.wraps(call)
    def guarded_call(runner: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(runner, *args, **kwargs)
        except Exception as error:
            if (source := sources.get(runner)) and source.exists():  # a script may have removed its own copy
                with _naming(source):
                    onnx_checks.explain(onnx_checks.check_file(source), error, runner)
            raise

    runner_class.__init__, runner_class.__call__ = guarded_init, guarded_call


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except PrebuiltError as error:
        raise PrebuiltError(f"{path.name}: {error.cause}", error.cure) from None
