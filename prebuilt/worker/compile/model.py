"""An ONNX model as the function that openpilot's runtime calls."""

import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from tinygrad import Device, Tensor, dtypes

from prebuilt.errors import PrebuiltError
from prebuilt.internals import onnx_runner, tensors
from prebuilt.jobs.tasks.compiling import StagedModel
from prebuilt.onnx import onnx_graph, onnx_tensors
from prebuilt.worker.check import onnx_checks


class Parts(NamedTuple):
    """A model split into weights and the rest.

    tinygrad's own reading of the weights takes a third of a warm compile.
    """

    skeleton: Path  # the rest of the file
    weights: dict[str, onnx_tensors.Weight]


def parts_of(model: StagedModel) -> Parts | None:
    """Split the model, unless it is large: the subprocesses that lower kernels would keep a copy of its weights."""
    if model.is_large or not model.has_savings:
        return None
    floats = [name for name in ("float16", "float32") if onnx_runner.keeps(getattr(dtypes, name))]
    skeleton = model.source.with_name(f"{os.getpid()}.skeleton")  # beside the external data
    return Parts(skeleton, onnx_tensors.split(model.source, floats, skeleton))


def checked_graph(model: StagedModel) -> onnx_graph.Graph:
    graph = onnx_checks.check_file(model.source)
    if onnx_graph.flow(graph, graph.inputs).outputs.isdisjoint(model.outputs):
        raise PrebuiltError(onnx_checks.CONSTANT, "check the model's export")
    return graph


class Function:
    def __init__(self, model: StagedModel, graph: onnx_graph.Graph, parts: Parts | None = None) -> None:
        warnings.filterwarnings("ignore", message="input .* has mismatch on dtype")
        self._model, self._graph = model, graph
        self._runner = onnx_runner.module().OnnxRunner(parts.skeleton if parts else model.source)
        self.constants, self.weights = [], {}
        if parts:
            self.constants = onnx_runner.constants(self._runner)
            # On the device from the start, so that a JIT's two calls have one graph, which is scheduled once.
            for name, weight in parts.weights.items():
                self.weights[name] = tensors.with_data(weight.data, weight.shape, getattr(dtypes, weight.dtype))
            onnx_runner.give_weights(self._runner, self.weights)

    def __call__(self, /, **inputs: Any) -> Any:
        outputs = self.outputs(inputs)
        results = {name: _result(name, outputs[name]) for name in self._model.outputs}
        return results if self._model.all_outputs else results[self._model.outputs[0]]

    def outputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        try:
            outputs = self._runner({name: tensor.to(Device.DEFAULT) for name, tensor in inputs.items()})
        except Exception as error:
            onnx_checks.explain(self._graph, error, self._runner, self._cure())
            raise
        onnx_checks.check_branches(self._graph, self._runner)
        return dict(outputs)

    def _cure(self) -> str:
        if not (names := ", ".join(self._model.guessed)):
            return onnx_checks.WITHOUT_NODE
        guess = f"the free dimensions of {names} were taken as 1, so set input_shapes"
        return f"{guess}; failing that, {onnx_checks.WITHOUT_NODE}"


def _result(name: str, output: Any) -> Any:
    if not isinstance(output, Tensor) or not output.numel():
        raise PrebuiltError(
            f"tinygrad gives no tensor with values for its output {name}", "export the model without it"
        )
    # clone: the runtime reads a result's whole buffer, so it may not be a view into a larger one
    return output.cast("float32").clone()
