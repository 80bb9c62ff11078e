"""A loaded model, called from numpy."""

from typing import Any

import numpy as np
from tinygrad import Device, Tensor

from prebuilt.errors import PrebuiltError
from prebuilt.samples.rows import Arrays
from prebuilt.worker import compat


class Runner:
    """Calls a loaded model as openpilot's daemons do: NPY inputs are made once and changed in place."""

    def __init__(self, jit: Any, first_output: str) -> None:
        self.jit, self.first_output = jit, first_output
        self.devices = {str(k): device for k, (_, _, device) in compat.expected_inputs(jit.captured).items()}
        self.held: Arrays = {}
        self.tensors: dict[str, Any] = {}

    def feed(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            if self.devices[name] == "NPY" and name in self.held:
                self.held[name][...] = array
            else:
                self.held[name] = np.array(array, order="C")
                self.tensors |= as_tensors({name: self.held[name]}, self.devices)

    def step(self) -> Arrays:
        self.result = self.jit(**self.tensors)
        return as_arrays(self.result, self.first_output)

    def __call__(self, arrays: Arrays) -> Arrays:
        self.feed(arrays)
        return self.step()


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
