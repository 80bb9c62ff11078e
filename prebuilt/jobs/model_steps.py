"""The steps of a PrebuiltModel: its metadata and its compile."""

import os
import tempfile
from pathlib import Path

from prebuilt.console import Interrupted
from prebuilt.errors import Misfit, PrebuiltError, prefixed
from prebuilt.inputs import onnx
from prebuilt.jobs import model_checks, references
from prebuilt.jobs.child import DIVIDED, KILLED, ChildFailed
from prebuilt.jobs.job import Job
from prebuilt.jobs.tasks import compiling, misfits
from prebuilt.jobs.tasks.compiling import ModelReplayed, StagedModel
from prebuilt.kinds.model import ModelSpec
from prebuilt.onnx import onnx_graph, onnx_storage
from prebuilt.protocol import LARGE_MODEL_BYTES
from prebuilt.receipts.evidence import samples_path
from prebuilt.records import flags
from prebuilt.records.built import Built

_WIDE_INTEGERS = ("int32", "int64", "uint32", "uint64")


def run(spec: ModelSpec, job: Job) -> Built:
    described = onnx.read(job.model_copy(), job.declaration.onnx)
    model = _model(job, described, job.stage.out / spec.pickle, job.stage.out / spec.metadata)
    for notice in _notices(described, model):
        job.console.say(f"{job.name}{notice}")
    job.environment.require_clang()
    model = model._replace(output_shapes=_free_output_shapes(job, described, model))
    replayed = _compiled_and_checked(job, model)
    if job.environment.target == "QCOM" and flags.IR3 in job.targets_of(model.pickle):
        raise PrebuiltError(
            "tinygrad fell back to Mesa's compiler, whose pickles DEV=QCOM cannot run",
            "repair Qualcomm's compiler library, or choose profile='qcom-ir3'",
        )
    return _built(described, model, replayed)


def _compiled_and_checked(job: Job, model: StagedModel) -> ModelReplayed:
    steps = _with_savings_if_they_fit if model.is_builtin else _by_script
    try:
        return steps(job, model)
    except ChildFailed as crash:
        if crash.cause != DIVIDED or not model_checks.has_samples(job, model):
            raise
    return steps(job, model_checks.on_samples(job, model, "it divided an integer by zero on synthetic inputs"))


def _free_output_shapes(job: Job, described: onnx.Model, model: StagedModel) -> dict[str, list[int]]:
    """The shapes that input_shapes gives the free outputs. Without it the metadata keeps zeros, as openpilot's does."""
    free = [name for name, value in described.outputs.items() if value.shape is None or 0 in value.shape]
    if not model.input_shapes or not free:
        return {}
    try:
        shapes = job.child.task(f"compiling {job.declaration.onnx}", compiling.OUTPUT_SHAPES, model)
    except PrebuiltError as error:
        if model.is_builtin or isinstance(error, Interrupted):
            raise
        job.console.say(
            f"{job.name}: its metadata lacks the sizes of {', '.join(free)}, "
            "since the model does not run without its compile script"
        )
        return {}
    return {name: shapes[name] for name in free if name in shapes}


def _by_script(job: Job, model: StagedModel) -> ModelReplayed:
    _compile(job, model)
    if not isinstance(job.recipe["metadata"], str):
        request = compiling.Extract(model.original, model.metadata, model.input_shapes, model.output_shapes)
        job.helper.task(f"reading {job.declaration.onnx}", compiling.EXTRACT, request)
    obstacle = job.unknown_containers.get(model.pickle.name)
    return ModelReplayed(obstacle=obstacle) if obstacle else _check_foreign(job, model)


def _check_foreign(job: Job, model: StagedModel) -> ModelReplayed:
    """Check a pickle that our compiler did not make, and whose If branches are therefore still unchecked."""
    if onnx_graph.varying_branches(onnx_graph.read(model.source)):
        job.child.task(f"compiling {job.declaration.onnx}", compiling.DIAGNOSE, model)
    model_checks.ask_onnxruntime(job, model)
    return model_checks.replay(job, model)


def _with_savings_if_they_fit(job: Job, model: StagedModel) -> ModelReplayed:
    """Compile with the savings, which rely on tinygrad's insides.

    After a failure that they may have caused, compile plainly.
    """
    is_compiled = False
    try:
        _compile(job, model)
        is_compiled = True
        model_checks.ask_onnxruntime(job, model)
        return model_checks.replay(job, model)
    except PrebuiltError as error:
        is_the_models = not is_compiled and not isinstance(error, ChildFailed | Misfit)
        if is_the_models or isinstance(error, Interrupted) or error.cause == KILLED:
            raise
        cause = error.cause.partition("failed: ")[2] if isinstance(error, Misfit) else f"with them, {error.cause}"
    for answer in model.answers.iterdir():
        answer.unlink()
    _compile(job, plain := model._replace(has_savings=False))
    model_checks.ask_onnxruntime(job, plain)
    replayed = model_checks.replay(job, plain)
    misfits.note(job.stage.path, misfits.Aid.SAVINGS, cause)
    return replayed


def check_existing(job: Job, pickle: Path, metadata: Path) -> Built:
    """Run a build's checks on a pickle and metadata that another compiler made."""
    described = onnx.read(job.model_copy(), job.declaration.onnx)
    model = _model(job, described, pickle, metadata)._replace(is_builtin=False)
    job.environment.require_clang()
    return _built(described, model, _check_foreign(job, model))


def _built(described: onnx.Model, model: StagedModel, replayed: ModelReplayed) -> Built:
    passed = {"replay": not replayed.obstacle, "onnxruntime": replayed.agrees_with_onnxruntime}
    return Built(
        checks=tuple(check for check in passed if passed[check]),
        input_types={name: value.dtype for name, value in described.inputs.items()},
        kernels={} if replayed.kernels is None else {"": replayed.kernels},
        unchecked={model.pickle.name: replayed.obstacle} if replayed.obstacle else {},
    )


def _model(job: Job, described: onnx.Model, pickle: Path, metadata: Path) -> StagedModel:
    declaration, original = job.declaration, job.model_copy()
    shapes, all_outputs = job.recipe.get("input_shapes", {}), job.recipe.get("all_outputs", False)
    interface = onnx.as_called(described.inputs, shapes, declaration.onnx)
    with prefixed(declaration.onnx):
        onnx_storage.refuse_empty_inputs(original)
        source = onnx_storage.mended(original, job.stage.path / "mended", shapes)
    integers = [name for name, value in interface.items() if "int" in value.dtype]
    samples = declaration.qualification and samples_path(declaration, declaration.qualification)
    size = sum(os.path.getsize(original.parent / name) for name in (original.name, *described.external))
    return StagedModel(
        original,
        source,
        pickle,
        metadata,
        references=job.stage.path / "references.npz",
        answers=Path(tempfile.mkdtemp(dir=job.stage.path)),
        interface=interface,
        outputs=list(described.outputs)[: None if all_outputs else 1],
        all_outputs=all_outputs,
        input_shapes=shapes,
        guessed=[name for name, value in described.inputs.items() if 0 in (value.shape or ()) and name not in shapes],
        divisors=[name for name in integers if name in described.divisors],
        is_half=flags.is_half(declaration.flags) or described.has_float16,
        is_large=size > LARGE_MODEL_BYTES,
        is_builtin=not isinstance(job.recipe["compiler"], str),
        samples=samples or None,
        has_onnxruntime=references.are_available(job),
    )


def _notices(described: onnx.Model, model: StagedModel) -> list[str]:
    """Notices of where the pickle's interface differs from the ONNX file's. Each is printed after the model's name."""
    notices = []
    if len(described.outputs) > len(model.outputs):
        notices.append(
            f" has {len(described.outputs)} outputs, and openpilot's contract returns the first, "
            f"{model.outputs[0]}; outputs='all' returns all by name"
        )
    for name in model.guessed:
        if 0 in (described.inputs[name].shape or ())[1:] or model.input_shapes:  # a batch size of 1 needs no notice
            shape = model.interface[name].shape
            notices.append(
                f": the input {name} has free dimensions, and is compiled as {shape}; input_shapes sets them"
            )
    for name in model.outputs:
        dtype = described.outputs[name].dtype
        if dtype in _WIDE_INTEGERS and not onnx_graph.is_position(onnx_graph.read(model.original), name):
            notices.append(
                f": the output {name} is {dtype}, and the pickle returns float32, which loses integers beyond {2**24:,}"
            )
    return notices


def _compile(job: Job, model: StagedModel) -> None:
    what = f"compiling {job.declaration.onnx}"
    compiler, extractor = job.recipe["compiler"], job.recipe["metadata"]
    if isinstance(extractor, str):
        sized = onnx_storage.with_output_shapes(model.source, job.stage.path, model.output_shapes)
        _run_script(job, model, extractor, sized)
        job.require_output(sized.with_name(model.metadata.name), extractor).replace(model.metadata)
    if isinstance(compiler, str):
        _run_script(job, model, compiler, model.source, model.pickle)
        job.require_output(model.pickle, compiler)
    else:
        request = compiling.Compile(model, writes_metadata=not isinstance(extractor, str))
        kernels, lowered = job.child.task(what, compiling.COMPILE, request)
        if kernels is not None and lowered is not None:
            job.console.say(f"{job.name}: {kernels} kernels; {lowered} lowered, set-up kernels included")


def _run_script(job: Job, model: StagedModel, script: str, *arguments: Path) -> None:
    job.console.phase(job.name, f"running {os.path.basename(script)}")
    try:
        job.child.run(script, [job.environment.python, job.declaration.path(script), *arguments])
    except ChildFailed as failure:
        if fault := _fault_of(job, model):
            raise PrebuiltError(f"{fault}\n{failure}") from None
        raise


def _fault_of(job: Job, model: StagedModel) -> PrebuiltError | None:
    """Why tinygrad cannot run this model, whatever the script."""
    try:
        job.child.task(f"compiling {job.declaration.onnx}", compiling.DIAGNOSE, model)
    except Interrupted:
        raise
    except (ChildFailed, Misfit):
        return None
    except PrebuiltError as fault:
        return fault
    return None
