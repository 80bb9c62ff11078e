"""Runs a saved pickle over a sample set, for its figures and its step times."""

import gc
import os
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from prebuilt.errors import PrebuiltError
from prebuilt.jobs.tasks.measuring import Measured
from prebuilt.jobs.tasks.samples import Measure, Outputs, Prepared
from prebuilt.receipts.agreement import SliceFigures
from prebuilt.records.built import Place, RanOn
from prebuilt.samples import rows
from prebuilt.worker import compat, progress
from prebuilt.worker.check import loading, saved_jits
from prebuilt.worker.check.figures import Figures
from prebuilt.worker.check.runner import Runner
from prebuilt.worker.settings import SETTINGS

Result = TypeVar("Result")


class Clock:
    """Keeps the best time of each sample, and the CPU cores that the process had meanwhile."""

    def __init__(self, repeats: int) -> None:
        self.repeats = repeats
        self.milliseconds: list[float] = []
        self.cores = {_cores()}

    def time(self, step: Callable[[], Result]) -> Result:
        times = []
        for _ in range(self.repeats):
            started = time.perf_counter()
            result = step()
            times.append(time.perf_counter() - started)
        self.milliseconds.append(float(f"{min(times) * 1000:.4g}"))
        self.cores.add(_cores())
        return result

    def measured(self, slices: dict[str, SliceFigures], errors: list[float | None]) -> Measured:
        ran_on, twins = _ran_on()
        return Measured(slices, errors, self.milliseconds, ran_on, twins, tuple(sorted(self.cores)))


def _ran_on() -> tuple[RanOn, tuple[str, ...]]:
    if not SETTINGS.stand_in:
        return RanOn.TARGET, ()
    from prebuilt.workstation.adreno import stand_in

    return stand_in.ran_on()


def _cores() -> str:
    """Those that are online and allowed, as taskset spells them. macOS has no affinity."""
    numbers = sorted(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def measure(request: Measure) -> Measured:
    pickle, metadata, prepared, repeats, is_baseline, within = request
    progress.phase("running the baseline" if is_baseline else "running the pickle")
    if isinstance(metadata, Outputs):
        first_output, slices = metadata.first, metadata.cuts
    else:
        described = loading.read_metadata(metadata)
        first_output, slices = next(iter(described["output_shapes"])), described["output_slices"]
    run = Runner(saved_jits.at(Place(pickle.name, within), saved_jits.jits_in(pickle)), first_output)
    if missing := run.devices.keys() - prepared.inputs.arrays.keys():
        raise PrebuiltError(f"it takes {', '.join(missing)}, which the samples lack", "use a latency budget instead")
    gc.freeze()
    gc.enable()
    return over_samples(run, prepared, slices, repeats, is_baseline)


def over_samples(
    run: Runner, prepared: Prepared, slices: dict[str, slice], repeats: int = 1, is_baseline: bool = False
) -> Measured:
    inputs, reference = prepared.inputs, prepared.reference
    assert reference
    formats = {str(name): dtype.fmt for name, (_, dtype, _) in compat.expected_inputs(run.jit.captured).items()}
    figures, clock = Figures(slices), Clock(repeats)
    for done, index in enumerate(prepared.order):
        progress.detail(f"{done + 1} of {len(prepared.order)}")
        sample = rows.read(inputs.folder, {name: inputs.arrays[name] for name in formats}, index)
        run.feed({name: array.astype(formats[name], copy=False) for name, array in sample.items()})
        if not done:
            run.step()  # the first call loads the kernels
        actual = clock.time(run.step)
        try:
            figures.add(actual, rows.read(*reference, index))
        except PrebuiltError:
            if not is_baseline:
                raise
            figures.worst.append(None)
    return clock.measured(figures.columns, figures.worst)
