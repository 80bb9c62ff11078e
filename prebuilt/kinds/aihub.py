"""PrebuiltAIHub: a model for a Snapdragon NPU, compiled and run on Qualcomm AI Hub."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from prebuilt.errors import PrebuiltError, UsageError, unknown
from prebuilt.kinds.derived import Derived, Keywords, Sampling, sampling_from
from prebuilt.records.built import Agreed, Built, Precision
from prebuilt.records.recipe import Recipe
from prebuilt.storage import documents, typed
from prebuilt.tasks.aihub import STEPS, Device, Done, Input, Plan, Profile, Runtime, Source, Step, Steps, Target

if TYPE_CHECKING:
    from prebuilt.children.child import Child
    from prebuilt.children.console import Console
    from prebuilt.children.job import Job

T = TypeVar("T")
JOBS = ("quantize", "compile", "link", "inference")
BUDGETS = ("latency_ms", "memory_mb", "cpu_layers")
_SUFFIXES = {Runtime.TFLITE: ".tflite", Runtime.CONTEXT_BINARY: ".bin", Runtime.ONNX: "_aihub.onnx"}
_NETWORK = ("QAIHUB_", "AWS_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_", "REQUESTS_CA_BUNDLE")


class AIHubSpec(NamedTuple):
    model: str
    device_outputs: str
    target: Target
    sampling: Sampling
    budgets: Mapping[str, float]
    plan: Plan = Plan()

    @property
    def outputs(self) -> list[str]:
        return [self.model, self.device_outputs]

    @property
    def is_shipped(self) -> bool:
        return True

    def to_recipe(self) -> Recipe:
        settings = typed.to_json(self.target) | typed.to_json(self.sampling)
        if self.budgets:
            settings["budgets"] = dict(self.budgets)
        return Recipe(outputs=self.outputs, aihub=settings)

    def upgraded(self) -> AIHubSpec:
        return self

    def run(self, job: Job) -> Built:
        done, agreed = self.run_steps(job, list(Step), job.stage.out / self.model, job.stage.out / self.device_outputs)
        facts = typed.to_json(done)
        others = {part: facts[part] for part in ("device", "toolchain", "sdk", "profile")}
        return Built(checks=("agreement", "profile"), agreement=agreed, others=others)

    def run_steps(
        self, job: Job, wanted: Collection[Step], download: Path | None, outputs: Path | None
    ) -> tuple[Done, Agreed | None]:
        """The steps named, after those that they need."""
        from prebuilt.qualify.comparison import Original

        sampling, validates = self.sampling, Step.VALIDATE in wanted
        original, runs = Original(job, sampling.shapes, sampling.input_name), validates or Step.PROFILE in wanted
        graph = original.graph
        request = Steps(
            self.plan,
            self.target,
            compiles=set(wanted) != {Step.QUANTIZE},
            runs=runs,
            source=Source(original.source, job.model_digest, graph.external),
            inputs=tuple(
                Input(name, original.interface[name].shape, sampling.dtypes.get(name, value.dtype))
                for name, value in graph.inputs.items()
            ),
            calibration=original.samples(sampling.calibration, with_reference=False) if sampling.calibration else None,
            samples=original.samples(sampling.samples, with_reference=validates) if runs else None,
            output_names=tuple(graph.outputs),
            outputs=outputs or original.scratch() / "outputs.npz",
            download=download,
        )
        child = sdk_child(job.name, self.plan, job.stage.path, job.console, job.host.variables)
        done, agreed = child.task("AI Hub", STEPS, request), None
        if validates:
            assert request.samples and done.outputs
            precision = Precision.INT8 if sampling.calibration or graph.is_quantised else Precision.FLOAT16
            agreed = original.require_agreement(request.samples, done.outputs, precision, sampling.thresholds)
        if Step.PROFILE in wanted:
            assert done.profile
            self.require_budgets(done.profile)
            job.console.say(f"{job.name}: {done.profile}")
        return done, agreed

    def require_budgets(self, profile: Profile) -> None:
        actual = dict(zip(BUDGETS, (profile.latency_ms, profile.memory_mb, profile.layers.get("CPU", 0)), strict=True))
        over = {name: most for name, most in self.budgets.items() if actual[name] > most}
        if faults := [f"{name} is {actual[name]:g}, over its budget of {most:g}" for name, most in over.items()]:
            raise PrebuiltError(f"{'; '.join(faults)}\n{profile}\nchange the model or its options, or the budget")


def sdk_child(name: str, plan: Plan, scratch: Path, console: Console, host: Mapping[str, str]) -> Child:
    from prebuilt.children.child import Child
    from prebuilt.children.environment import Environment

    environment = Environment({}, host=host)
    environment.python = plan.python or os.environ.get("PREBUILT_AIHUB_PYTHON") or sys.executable
    environment.variables |= {k: v for k, v in {**os.environ, **host}.items() if k.upper().startswith(_NETWORK)}
    return Child(name, environment, str(scratch), scratch, console)


def from_keywords(stem: str, given: Keywords, plan: Plan) -> Derived:
    if (chosen := str(given["runtime"])) not in list(Runtime):
        raise unknown("runtime", chosen, Runtime)
    target = Target(
        runtime := Runtime(chosen),
        _device(given.get("device")),
        _table(given, "options", JOBS, str),
        _table(given, "job_names", JOBS, str),
        str(given.get("model_id") or ""),
    )
    name, sampling, budgets = f"{stem}_{runtime}", sampling_from(given), _table(given, "budgets", BUDGETS, float)
    spec = AIHubSpec(stem + _SUFFIXES[runtime], f"{name}_outputs.npz", target, sampling, budgets, plan)
    return Derived(name, spec, sampling)


def from_recipe(made_from: Recipe) -> AIHubSpec:
    settings, place = made_from["aihub"], f"the recipe of {', '.join(made_from['outputs'])}"
    if len(made_from["outputs"]) != 2:
        raise UsageError(f"{place} is not an AI Hub build's", documents.RESTORE)
    model, device_outputs = made_from["outputs"]
    target, sampling = typed.parse(Target, settings, place), typed.parse(Sampling, settings, place)
    return AIHubSpec(model, device_outputs, target, sampling, _table(settings, "budgets", BUDGETS, float))


def _device(value: object) -> Device:
    device = {"name": value} if isinstance(value, str) else value
    if not isinstance(device, Mapping) or not any(device.values()):
        raise UsageError("name a device, such as 'Samsung Galaxy S24', or {'os': '14', 'attributes': [...]}")
    for part in device.keys() - set(Device._fields):
        raise unknown("part of device", part, Device._fields)
    attributes = device.get("attributes") or []
    listed = sorted(map(str, [attributes] if isinstance(attributes, str) else attributes))
    return Device(str(device.get("name") or ""), str(device.get("os") or ""), tuple(listed))


def _table(given: Keywords, keyword: str, keys: tuple[str, ...], kind: type[T]) -> dict[str, T]:
    table = given.get(keyword) or {}
    kinds = (float, int) if kind is float else (kind,)
    if not isinstance(table, Mapping) or not all(type(item) in kinds for item in table.values()):
        raise UsageError(f"{keyword} must be a dict with a {kind.__name__} for any of {', '.join(keys)}, not {table!r}")
    for key in table.keys() - set(keys):
        raise unknown(f"key of {keyword}", key, keys)
    return dict(table)
