"""A plain capture-and-pickle, with none of the plugin's caches or checks: capture.py ONNX PICKLE."""

import pickle
import sys

import numpy as np
from tinygrad import Device, Tensor, TinyJit
from tinygrad.nn.onnx import OnnxRunner

runner = OnnxRunner(sys.argv[1])


def model(**inputs: Tensor) -> Tensor:
    outputs = runner({name: tensor.to(Device.DEFAULT) for name, tensor in inputs.items()})
    return next(iter(outputs.values())).cast("float32")


jit = TinyJit(model, prune=True)
for _ in range(2):
    image, calibration = np.ones((1, 1382400), np.uint8), np.ones((1, 3), np.float32)
    jit(input_img=Tensor(image).realize(), calib=Tensor(calibration, device="NPY")).numpy()
with open(sys.argv[2], "wb") as file:
    pickle.dump(jit, file)
