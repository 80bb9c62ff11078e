"""An ONNX model as the function that openpilot's runtime calls."""

import warnings
from typing import Any

import numpy as np
from tinygrad import Device, Tensor

from prebuilt.errors import PrebuiltError
from prebuilt.qualify.rows import Arrays
from prebuilt.worker import compat

# How many of their first arguments these take values from. Of the rest they take only the shape or type.
_VALUE_ARGUMENTS = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}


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


def function_of(path: str, all_outputs: bool) -> Any:
    warnings.filterwarnings("ignore", message="input .* has mismatch on dtype")
    runner = compat.onnx_runner(path)
    if unsupported := sorted({node.op for node in runner.graph_nodes} - set(runner.onnx_ops)):
        raise PrebuiltError(
            f"this tinygrad does not support the operator {', '.join(unsupported)}",
            "export the model without it, or update tinygrad",
        )
    _refuse_frozen_inputs(runner)

    def run(**inputs: Any) -> Any:
        outputs = runner({name: tensor.to(Device.DEFAULT) for name, tensor in inputs.items()})
        # clone: the runtime reads a result's whole buffer, so it may not be a view into a larger one
        results = {name: output.cast("float32").clone() for name, output in outputs.items()}
        return results if all_outputs else next(iter(results.values()))

    return run


def _refuse_frozen_inputs(runner: Any) -> None:
    """An axis, offset or shape keeps the value it had at capture. The replay check, which reuses that, would pass."""
    fixed, origins = compat.fixed_arguments(runner), {name: name for name in runner.graph_inputs}
    for node in runner.graph_nodes:
        for position, name in enumerate(node.inputs[: _VALUE_ARGUMENTS.get(node.op)]):
            if name not in origins:
                continue
            if position in fixed.get(node.op, ()):
                raise PrebuiltError(
                    f"its input {origins[name]} decides argument {position + 1} of a {node.op}, which tinygrad fixes "
                    "when it compiles",
                    "export the model with a constant there",
                )
            origins |= dict.fromkeys(node.outputs, origins[name])
