"""An ONNX model as the function that openpilot's runtime calls."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Device, Tensor, dtypes

from prebuilt.errors import PrebuiltError
from prebuilt.qualify.rows import Arrays
from prebuilt.scan import onnx_graph, onnx_tensors
from prebuilt.tasks.compiling import Model
from prebuilt.worker import compat, onnx_checks

CONSTANT = "its output is the same whatever the inputs"


def as_tensors(arrays: Arrays, devices: dict[str, str] | None = None) -> dict[str, Any]:
    """Images are on the compute device; the rest on NPY, where the caller changes them in place."""
    for name, array in arrays.items():
        if not array.ndim:
            raise PrebuiltError(
                f"its input {name} is a scalar, which tinygrad takes for a constant", "export it with the shape [1]"
            )
    devices = devices or {name: Device.DEFAULT if "img" in name else "NPY" for name in arrays}
    return {name: Tensor(array, device=devices[name]).realize() for name, array in arrays.items()}


def as_arrays(result: Any, first_output: str) -> Arrays:
    tensors = result if isinstance(result, dict) else {first_output: result}
    return {name: np.array(tensor.numpy()) for name, tensor in tensors.items()}


def function_of(model: Model) -> Any:
    warnings.filterwarnings("ignore", message="input .* has mismatch on dtype")
    graph = onnx_checks.check_file(model.source)
    if onnx_graph.flow(graph, graph.inputs).outputs.isdisjoint(model.outputs):
        raise PrebuiltError(CONSTANT, "check the model's export")
    # The forks that lower kernels would keep a copy of weights that we had read.
    runner = onnx_checks.frontend().OnnxRunner(model.source) if model.is_large else _runner_of(model.source)
    cure = onnx_checks.WITHOUT_NODE
    if model.guessed:
        names = ", ".join(model.guessed)
        cure = f"the free dimensions of {names} were taken as 1, so set input_shapes; failing that, {cure}"

    def run(**inputs: Any) -> Any:
        try:
            outputs = runner({name: tensor.to(Device.DEFAULT) for name, tensor in inputs.items()})
        except Exception as error:
            onnx_checks.explain(graph, error, runner, cure)
            raise
        onnx_checks.check_branches(graph, runner)
        results = {name: _result(name, outputs[name]) for name in model.outputs}
        return results if model.all_outputs else results[model.outputs[0]]

    return run


def _runner_of(path: Path) -> Any:
    """We read the weights: tinygrad builds a graph to read each, which would take a third of a warm compile."""
    frontend = onnx_checks.frontend()
    is_kept = getattr(frontend, "is_dtype_supported", lambda _: True)  # older ones convert what the device lacks
    floats = [name for name in ("float16", "float32") if is_kept(getattr(dtypes, name))]
    skeleton = path.with_name(f"{os.getpid()}.skeleton")  # beside the external data
    weights = onnx_tensors.split(path, floats, skeleton)
    runner = frontend.OnnxRunner(skeleton)
    for name, (dtype, shape, data) in weights.items():
        runner.graph_values[name] = _on_device(data, dtype, shape)
        runner.graph_inputs.pop(name, None)  # old exporters list weights as inputs
    return runner


def _on_device(data: bytearray, dtype: str, shape: tuple[int, ...]) -> Any:
    """There from the start, so that a JIT's two calls have one graph, which is scheduled once."""
    tensor = Tensor.empty(*shape, dtype=getattr(dtypes, dtype))
    compat.copy_in(tensor.uop.base.buffer.ensure_allocated(), data)
    return tensor


def _result(name: str, output: Any) -> Any:
    if not isinstance(output, Tensor) or not output.numel():
        raise PrebuiltError(
            f"tinygrad gives no tensor with values for its output {name}", "export the model without it"
        )
    # clone: the runtime reads a result's whole buffer, so it may not be a view into a larger one
    return output.cast("float32").clone()
