"""A loaded model, called from numpy."""

from typing import Any

import numpy as np

from prebuilt.qualify.rows import Arrays
from prebuilt.worker import compat, model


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
                self.tensors |= model.as_tensors({name: self.held[name]}, self.devices)

    def step(self) -> Arrays:
        self.result = self.jit(**self.tensors)
        return model.as_arrays(self.result, self.first_output)

    def __call__(self, arrays: Arrays) -> Arrays:
        self.feed(arrays)
        return self.step()
