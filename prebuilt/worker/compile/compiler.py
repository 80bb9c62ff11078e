"""The built-in compiler: ONNX in, a captured TinyJit out. Also the same model, run to check a host's compiler."""

import contextlib
import os
import sys
from typing import Any

from tinygrad import Device, TinyJit

from prebuilt.jobs.tasks.compiling import Compile, Compiled, Extract, StagedModel
from prebuilt.worker import compat, progress, work_groups
from prebuilt.worker.check import probes
from prebuilt.worker.check.runner import as_arrays, as_tensors
from prebuilt.worker.compile import model, saving, templates
from prebuilt.worker.compile.metadata import extract
from prebuilt.worker.inject import kernel_cache
from prebuilt.worker.settings import SETTINGS


def compile_model(request: Compile) -> Compiled:
    sys.setrecursionlimit(50_000)  # pickle recurses once per UOp in a chain, such as a large kernel
    subject = request.model
    progress.phase("reading the model")
    if request.writes_metadata:
        extract(Extract(subject.original, subject.metadata, subject.input_shapes))
    kernels = compat.kernels(_saved_jit(subject).captured)
    if table := SETTINGS.work_groups:
        tuned = work_groups.tuned_count(table, kernels)
        progress.notice(f"{tuned} of {len(kernels)} kernels use a work-group size from the table")
    return Compiled(len(kernels), kernel_cache.count())


def _saved_jit(subject: StagedModel) -> Any:
    _start_device()
    graph, parts = model.checked_graph(subject), model.parts_of(subject)
    if not parts or not templates.are_possible():
        return _captured(model.Function(subject, graph, parts), subject)
    template = templates.Template(subject, parts)
    if jit := template.filled():
        progress.phase("putting its weights into an earlier capture")
        saving.save(jit, str(subject.pickle))
        if subject.awaits_unjitted:  # the replay check has begun, on another core
            _save_answer(model.Function(subject, graph, parts), subject)
        return jit

    function = model.Function(subject, graph, parts)
    with template.recording(function) as recorded:
        jit = _captured(recorded, subject)
    template.keep(jit, function)
    return jit


def _captured(function: Any, subject: StagedModel) -> Any:
    jit = TinyJit(function, prune=True)
    _save_answer(jit, subject)  # a JIT's first call is a plain run, so this answer costs nothing
    progress.phase("capturing")
    with _unemulated():
        jit(**as_tensors(probes.captured(subject)))
    Device.default.synchronize()
    saving.save(jit, str(subject.pickle))
    return jit


def _unemulated() -> contextlib.AbstractContextManager[None]:
    if not SETTINGS.stand_in:
        return contextlib.nullcontext()
    from prebuilt.workstation.adreno import stand_in

    return stand_in.not_emulating_captures()


def run_unjitted(request: StagedModel) -> None:
    os.nice(10)  # beside a host's compiler, on the time that it leaves
    _start_device()
    _save_answer(model.function_of(request), request)


def diagnose(request: StagedModel) -> None:
    """After a host's script has crashed: raises if the model is the cause. It computes only shapes."""
    _start_device()
    model.function_of(request)(**as_tensors(probes.checked(request)))


def _start_device() -> None:
    """First, since a device that cannot start is no fault of the model's."""
    Device.default.synchronize()


def _save_answer(function: Any, subject: StagedModel) -> None:
    progress.phase("running it without the JIT")
    result = function(**as_tensors(probes.checked(subject)))
    probes.save(subject.unjitted, [as_arrays(result, subject.outputs[0])])
