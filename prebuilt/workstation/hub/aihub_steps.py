"""The steps of a PrebuiltAIHub, as scons's process sees them."""

import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from prebuilt.console import Console
from prebuilt.errors import PrebuiltError
from prebuilt.jobs.child import Child
from prebuilt.jobs.environment import Environment
from prebuilt.jobs.job import Job
from prebuilt.kinds.aihub import BUDGETS, AIHubSpec
from prebuilt.kinds.aihub_settings import Plan, Step
from prebuilt.records.built import Agreed, Built, Precision
from prebuilt.storage import typed
from prebuilt.workstation.hub.comparison import Original
from prebuilt.workstation.hub.tasks import STEPS, Done, InputSpec, ModelFile, Profile, Steps

_NETWORK = ("QAIHUB_", "AWS_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_", "REQUESTS_CA_BUNDLE")


def run(spec: AIHubSpec, job: Job) -> Built:
    done, agreed = run_steps(spec, job, list(Step), job.stage.out / spec.model, job.stage.out / spec.device_outputs)
    facts = typed.to_json(done)
    others = {part: facts[part] for part in ("device", "toolchain", "sdk", "profile")}
    return Built(checks=("agreement", "profile"), agreement=agreed, others=others)


def run_steps(
    spec: AIHubSpec, job: Job, wanted: Collection[Step], download: Path | None, outputs: Path | None
) -> tuple[Done, Agreed | None]:
    """Run the wanted steps, and first those that they need."""
    sampling, validates = spec.sampling, Step.VALIDATE in wanted
    original, runs = Original(job, sampling.shapes, sampling.input_name), validates or Step.PROFILE in wanted
    graph = original.graph
    request = Steps(
        spec.plan,
        spec.target,
        compiles=set(wanted) != {Step.QUANTIZE},
        runs=runs,
        source=ModelFile(original.source, job.model_digest, graph.external),
        inputs=tuple(
            InputSpec(name, original.interface[name].shape, sampling.dtypes.get(name, value.dtype))
            for name, value in graph.inputs.items()
        ),
        calibration=original.samples(sampling.calibration, with_reference=False) if sampling.calibration else None,
        samples=original.samples(sampling.samples, with_reference=validates) if runs else None,
        output_names=tuple(graph.outputs),
        outputs=outputs or original.scratch() / "outputs.npz",
        download=download,
    )
    child = sdk_child(job.name, spec.plan, job.stage.path, job.console, job.invocation.variables)
    done, agreed = child.task("AI Hub", STEPS, request), None
    if validates:
        assert request.samples and done.outputs
        precision = Precision.INT8 if sampling.calibration or graph.is_quantised else Precision.FLOAT16
        agreed = original.require_agreement(request.samples, done.outputs, precision, sampling.thresholds)
    if Step.PROFILE in wanted:
        assert done.profile
        require_budgets(spec, done.profile)
        job.console.say(f"{job.name}: {done.profile}")
    return done, agreed


def require_budgets(spec: AIHubSpec, profile: Profile) -> None:
    actual = dict(zip(BUDGETS, (profile.latency_ms, profile.memory_mb, profile.layers.get("CPU", 0)), strict=True))
    over = {name: most for name, most in spec.budgets.items() if actual[name] > most}
    if faults := [f"{name} is {actual[name]:g}, over its budget of {most:g}" for name, most in over.items()]:
        raise PrebuiltError(f"{'; '.join(faults)}\n{profile}\nchange the model or its options, or the budget")


def sdk_child(name: str, plan: Plan, scratch: Path, console: Console, scons_env: Mapping[str, str]) -> Child:
    environment = Environment({}, scons_env=scons_env)
    environment.python = plan.python or os.environ.get("PREBUILT_AIHUB_PYTHON") or sys.executable
    environment.variables |= {k: v for k, v in {**os.environ, **scons_env}.items() if k.upper().startswith(_NETWORK)}
    return Child(name, environment, str(scratch), scratch, console)
