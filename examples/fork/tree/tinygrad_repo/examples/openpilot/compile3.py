"""compile3.py ONNX PICKLE: stands for tinygrad's script of this name."""

import pickle
import sys
from pathlib import Path

import numpy as np
from tinygrad import Tensor, TinyJit
from tinygrad.nn.onnx import OnnxRunner

model = OnnxRunner(sys.argv[1])
jit = TinyJit(lambda **inputs: model(inputs)["outputs"].realize())
for _ in range(3):
    jit(**{name: Tensor(np.ones(spec.shape, np.uint8)).realize() for name, spec in model.graph_inputs.items()})
Path(sys.argv[2]).write_bytes(pickle.dumps(jit))
