"""Runs a saved pickle over a sample set, for its figures and its step times."""

import gc
import time

from prebuilt.errors import PrebuiltError
from prebuilt.qualify import rows
from prebuilt.qualify.figures import Figures
from prebuilt.records.built import RanOn
from prebuilt.tasks.measuring import Measured
from prebuilt.tasks.samples import Measure
from prebuilt.worker import loading, progress
from prebuilt.worker.runner import Runner
from prebuilt.worker.settings import SETTINGS


def measure(request: Measure) -> Measured:
    pickle, metadata, prepared, repeats, is_baseline = request
    inputs, reference = prepared.inputs, prepared.reference
    assert reference
    progress.phase("running the baseline" if is_baseline else "running the pickle")
    described = loading.read_metadata(metadata)
    slices = described["output_slices"]
    run = Runner(loading.unpickle(pickle), next(iter(described["output_shapes"])))
    if missing := run.devices.keys() - inputs.arrays.keys():
        raise PrebuiltError(f"it takes {', '.join(missing)}, which the samples lack", "use a latency budget instead")
    figures, milliseconds = Figures(slices), []
    gc.freeze()
    gc.enable()
    for done, index in enumerate(prepared.order):
        progress.detail(f"{done + 1} of {len(prepared.order)}")
        run.feed(rows.read(inputs.folder, {name: inputs.arrays[name] for name in run.devices}, index))
        if not done:
            run.step()  # the first call loads the kernels
        times = []
        for _ in range(repeats):
            started = time.perf_counter()
            actual = run.step()
            times.append(time.perf_counter() - started)
        milliseconds.append(float(f"{min(times) * 1000:.4g}"))
        try:
            figures.add(actual, rows.read(*reference, index))
        except PrebuiltError:
            if not is_baseline:
                raise
            figures.worst.append(None)
    ran_on = RanOn.CPU_TWINS if SETTINGS.stand_in else RanOn.TARGET
    return Measured(figures.columns, figures.worst, milliseconds, ran_on)
