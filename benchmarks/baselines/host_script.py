"""A compile script as forks have them: host_script.py ONNX PICKLE [--untried].

It has the workload of tinygrad's compile3.py: inputs drawn by tinygrad, three calls of the JIT, a pickle, and then
twenty calls of that pickle and one on other inputs.
"""

import os
import pickle
import sys

import numpy as np
from tinygrad import Context, Device, Tensor, TinyJit, dtypes, helpers
from tinygrad.nn.onnx import OnnxRunner

SETTINGS = {"JIT_BATCH_SIZE": 0} | ({"OPENPILOT_HACKS": 1} if hasattr(helpers, "OPENPILOT_HACKS") else {})


def placed(arrays):
    return {name: Tensor(a, device=Device.DEFAULT if "img" in name else "NPY").realize() for name, a in arrays.items()}


def drawn(declared):
    shape = [size if isinstance(size, int) else 1 for size in declared.shape]
    dtype = dtypes.float32 if declared.dtype == dtypes.float16 else declared.dtype
    return (Tensor.randn(*shape, dtype=dtype) * 8).numpy()


def capture(source, target):
    runner = OnnxRunner(os.path.abspath(source))
    Tensor.manual_seed(1)
    arrays = {name: drawn(declared) for name, declared in runner.graph_inputs.items()}

    def model(**inputs):
        first, *_ = runner({name: tensor.to(Device.DEFAULT) for name, tensor in inputs.items()}).values()
        return first.cast(dtypes.float32)

    jit, inputs = TinyJit(model, prune=True), placed(arrays)
    with Context(**SETTINGS):
        *_, answer = [jit(**inputs).numpy().copy() for _ in range(3)]
    with open(target, "wb") as file:
        pickle.dump(jit, file)
    return arrays, answer


def try_out(target, arrays, answer):
    with open(target, "rb") as file:
        jit = pickle.load(file)
    inputs = placed(arrays)
    for _ in range(20):
        assert np.array_equal(jit(**inputs).numpy(), answer)
    assert not np.array_equal(jit(**placed({name: array * 2 for name, array in arrays.items()})).numpy(), answer)


source, target, *options = sys.argv[1:]
arrays, answer = capture(source, target)
if "--untried" not in options:
    try_out(target, arrays, answer)
