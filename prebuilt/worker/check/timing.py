"""Times the saved JITs that run models inside larger functions. Samples do not fit those, so their inputs are noise."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import numpy as np
from tinygrad import Device

from prebuilt.errors import PrebuiltError
from prebuilt.internals import jits
from prebuilt.jobs.tasks.jits import Time
from prebuilt.jobs.tasks.measuring import Measured, ModelStep
from prebuilt.worker import progress
from prebuilt.worker.check import calls, loading, measuring, values


def time_steps(request: Time) -> Measured:
    progress.phase("timing the saved JITs")
    files = {step.place.file for step in request.steps}
    found = {file: loading.jits_in(request.folder / file) for file in sorted(files)}
    steps = []
    for step in request.steps:
        file, within = step.place
        steps.append(_callable(step, loading.jit_at(request.folder / file, within, found[file])))

    def run() -> None:
        for step in steps:
            step()

    run()  # the first call loads the kernels
    gc.freeze()
    gc.enable()
    clock = measuring.Clock(request.repeats)
    for done in range(request.samples):
        progress.detail(f"{done + 1} of {request.samples}")
        clock.time(run)
    return clock.measured({}, [None] * request.samples)


def _callable(step: ModelStep, jit: Any) -> Callable[[], object]:
    expected = jits.expected_inputs(jit)
    names = [each.name for each in expected if each.name is not None]
    inputs = step.inputs[: len(expected)]
    given = [(each.name, each.dtype, each.shape) for each in inputs[: len(names)]]
    taken = [(str(name), calls.numpy_name(each.dtype), each.shape) for name, each in zip(names, expected, strict=False)]
    if len(inputs) != len(expected) or not all(map(_fits, given, taken)) or len(given) != len(taken):
        raise PrebuiltError(
            f"its {step.place} takes other inputs than the candidate's", "use a latency budget instead: --budget-ms"
        )
    generator = np.random.default_rng(0)
    tensors = [
        calls.make_tensor(each, values.other_than(each, None, generator), wanted.view)
        for each, wanted in zip(inputs, expected, strict=True)
    ]
    named = dict(zip(names, tensors, strict=False))
    args = [named.get(position) for position in range(max((n for n in names if isinstance(n, int)), default=-1) + 1)]
    kwargs = {name: tensor for name, tensor in named.items() if isinstance(name, str)}
    # tinygrad numbers the tensors in containers last, and does not mind which container.
    return functools.partial(_step, jit, [*args, tensors[len(names) :]], kwargs, {each.device for each in inputs})


def _fits(given: tuple[str, str, tuple[int, ...]], taken: tuple[str, str, tuple[int, ...]]) -> bool:
    return given[:2] == taken[:2] and taken[2] in ((), given[2])


def _step(jit: Any, args: list[Any], kwargs: dict[str, Any], devices: set[str]) -> None:
    jit(*args, **kwargs)
    for device in {Device.DEFAULT, *devices}:
        Device[device].synchronize()
