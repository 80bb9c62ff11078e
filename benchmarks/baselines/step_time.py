"""Print the median step time, in seconds, of each pickle named. They run turn about."""

import pickle
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from tinygrad import Tensor

models = [pickle.loads(Path(path).read_bytes()) for path in sys.argv[1:]]
image, calibration = np.ones((1, 1382400), np.uint8), np.ones((1, 3), np.float32)
inputs = {"input_img": Tensor(image).realize(), "calib": Tensor(calibration, device="NPY").realize()}
times: list[list[float]] = [[] for _ in models]
for _ in range(31):
    for model, taken in zip(models, times, strict=True):
        started = time.perf_counter()
        model(**inputs).numpy()
        taken.append(time.perf_counter() - started)
print(*(statistics.median(taken) for taken in times))
