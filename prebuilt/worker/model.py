"""An ONNX model as the function that openpilot's runtime calls."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tinygrad import Device, Tensor

from prebuilt.core.errors import PrebuiltError
from prebuilt.inputs import onnx
from prebuilt.worker import compat

Arrays = dict[str, NDArray[Any]]


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def inputs_of(path: str, input_shapes: dict[str, list[int]]) -> dict[str, Input]:
    """The contract takes float16 inputs as float32, and a symbolic dimension as 1 unless it is set."""
    return {
        name: Input(
            tuple(input_shapes.get(name) or [size or 1 for size in value.shape]),
            "float32" if value.dtype == "float16" else value.dtype,
        )
        for name, value in sorted(onnx.read(path).inputs.items())
    }


def random_inputs(inputs: dict[str, Input], seed: int) -> Arrays:
    """Positive floats and 0 or 1 for wide integers, so that a log, a root or an index stays valid."""
    generator = np.random.default_rng(seed)
    arrays = {}
    for name, (shape, dtype) in inputs.items():
        if np.dtype(dtype).kind == "f":
            values: Any = generator.uniform(0.05, 1, shape)
        else:
            values = generator.integers(0, {"uint8": 256, "int8": 128}.get(dtype, 2), shape)
        arrays[name] = np.asarray(values, dtype=dtype)
    return arrays


def as_tensors(arrays: Arrays, devices: dict[str, str] | None = None) -> dict[str, Any]:
    """Images are on the compute device; the rest on NPY, where the caller changes them in place."""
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
            f"this tinygrad does not support the operator {', '.join(unsupported)}; "
            "export the model without it, or update tinygrad"
        )

    def run(**inputs: Any) -> Any:
        outputs = runner({name: tensor.to(Device.DEFAULT) for name, tensor in inputs.items()})
        # clone: the runtime reads a result's whole buffer, so it may not be a view into a larger one
        results = {name: output.cast("float32").clone() for name, output in outputs.items()}
        return results if all_outputs else next(iter(results.values()))

    return run
