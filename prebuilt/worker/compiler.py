"""The built-in compiler: ONNX in, a captured TinyJit out. Also the same model, run to check a host's compiler."""

import os
from typing import Any

from tinygrad import Device, TinyJit

from prebuilt.qualify import probes
from prebuilt.tasks.compiling import Compile, Compiled, Extract, Model
from prebuilt.worker import compat, lowering, model, progress, saving
from prebuilt.worker.adreno import stand_in, work_groups
from prebuilt.worker.metadata import extract
from prebuilt.worker.settings import SETTINGS


def compile_model(request: Compile) -> Compiled:
    subject = request.model
    progress.phase("reading the model")
    if request.writes_metadata:
        extract(Extract(subject.original, subject.metadata, subject.input_shapes))
    jit = TinyJit(_function_of(subject), prune=True)

    # A JIT's first call is a plain run, which gives the replay check its answer at no cost.
    progress.phase("running it without the JIT")
    _save_answer(jit, subject)

    progress.phase("capturing")
    with stand_in.not_emulating_captures():
        jit(**model.as_tensors(probes.captured(subject)))
    Device.default.synchronize()
    saving.save(jit, str(subject.pickle))

    kernels = compat.kernels(jit.captured)
    if table := SETTINGS.work_groups:
        tuned = work_groups.tuned_count(table, kernels)
        progress.notice(f"{tuned} of {len(kernels)} kernels use a work-group size from the table")
    return Compiled(len(kernels), lowering.count())


def run_unjitted(request: Model) -> None:
    os.nice(10)  # beside a host's compiler, on the time that it leaves
    _save_answer(_function_of(request), request)


def diagnose(request: Model) -> None:
    """After a host's script has crashed: raises if the model is the cause. It computes only shapes."""
    _function_of(request)(**model.as_tensors(probes.checked(request)))


def _function_of(subject: Model) -> Any:
    Device.default.synchronize()  # a device that cannot start is no fault of the model's
    return model.function_of(subject)


def _save_answer(function: Any, subject: Model) -> None:
    result = function(**model.as_tensors(probes.checked(subject)))
    probes.save(subject.unjitted, [model.as_arrays(result, subject.outputs[0])])
