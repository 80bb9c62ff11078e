"""step_time.py ONNX STEPS PICKLE...: print each pickle's median step time, in seconds. They run turn about."""

import pickle
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from tinygrad import Device, Tensor


def ones(declared):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
    shape = [size.dim_value or 1 for size in declared.type.tensor_type.shape.dim]
    array = np.ones(shape, np.float32 if dtype == np.float16 else dtype)
    return Tensor(array, device=Device.DEFAULT if "img" in declared.name else "NPY").realize()


source, steps, *paths = sys.argv[1:]
graph = onnx.load(source).graph
weights = {weight.name for weight in graph.initializer}
inputs = {declared.name: ones(declared) for declared in graph.input if declared.name not in weights}
models = [pickle.loads(Path(path).read_bytes()) for path in paths]
times: list[list[float]] = [[] for _ in models]
for _ in range(int(steps)):
    for model, taken in zip(models, times, strict=True):
        started = time.perf_counter()
        model(**inputs).numpy()
        taken.append(time.perf_counter() - started)
print(*(statistics.median(taken) for taken in times))
