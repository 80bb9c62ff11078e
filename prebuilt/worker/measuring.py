"""Runs a saved pickle over a sample set, for its figures and its step times."""

import gc
import time

from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError
from prebuilt.qualify import rows
from prebuilt.qualify.figures import Figures
from prebuilt.worker import loading, progress
from prebuilt.worker.kernel_cache import Lowering
from prebuilt.worker.runner import Runner


def measure(pickle: str, metadata: str, prepared: Json, repeats: int, is_baseline: bool) -> Json:
    """A baseline may be another model, whose outputs cannot be compared: then it is only timed."""
    Lowering()
    progress.phase("running the baseline" if is_baseline else "running the pickle")
    described = loading.read_metadata(metadata)
    slices = described["output_slices"]
    run = Runner(loading.unpickle(pickle), next(iter(described["output_shapes"])))
    if missing := run.devices.keys() - prepared["inputs"].keys():
        raise PrebuiltError(f"it takes {', '.join(missing)}, which the samples lack; use a latency budget instead")
    figures, milliseconds, reference = Figures(slices), [], prepared["reference"]
    gc.freeze()
    gc.enable()
    for done, index in enumerate(prepared["order"]):
        progress.detail(f"{done + 1} of {prepared['count']}")
        run.feed(rows.read(prepared["folder"], {name: prepared["inputs"][name] for name in run.devices}, index))
        if not done:
            run.step()  # the first call loads the kernels
        times = []
        for _ in range(repeats):
            started = time.perf_counter()
            actual = run.step()
            times.append(time.perf_counter() - started)
        milliseconds.append(float(f"{min(times) * 1000:.4g}"))
        try:
            figures.add(actual, rows.read(reference["folder"], reference["outputs"], index))
        except PrebuiltError:
            if not is_baseline:
                raise
            figures.worst.append(None)
    return {"slices": figures.columns, "error": figures.worst, "milliseconds": milliseconds}
