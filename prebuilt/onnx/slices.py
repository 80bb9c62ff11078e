"""The names of the parts of a model's output, which openpilot keeps in a property of the ONNX file."""

import base64
import io
import math
import pickle
from typing import Any

from prebuilt.errors import PrebuiltError
from prebuilt.inputs import onnx


class _SlicesOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in (("builtins", "slice"), ("__builtin__", "slice")):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return slice


def _is_slice(value: object) -> bool:
    return isinstance(value, slice) and all(
        bound is None or type(bound) is int for bound in (value.start, value.stop, value.step)
    )


def output_slices(model: onnx.Model) -> dict[str, slice]:
    if "output_slices" not in model.properties:
        name, first = next(iter(model.outputs.items()))
        return {name: slice(0, None if first.shape is None else math.prod(first.shape) or None)}
    try:
        slices = _SlicesOnly(io.BytesIO(base64.b64decode(model.properties["output_slices"]))).load()
        if not isinstance(slices, dict) or not all(type(k) is str and _is_slice(v) for k, v in slices.items()):
            raise ValueError("it holds something else")
    except Exception as error:
        raise PrebuiltError(
            f"the property output_slices must be a base64 pickle of a dict of slices, but {error}",
            "export the model again",
        ) from None
    return slices
