"""The steps on AI Hub, and the gates on what they give."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from prebuilt.aihub.gate import Gate
from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError
from prebuilt.jobs.child import Child
from prebuilt.jobs.console import Console
from prebuilt.jobs.environment import Environment
from prebuilt.jobs.job import Job
from prebuilt.jobs.qualification import model_digest

ORDER = ("quantize", "compile", "validate", "profile", "download")
_NETWORK = ("QAIHUB_", "AWS_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_", "REQUESTS_CA_BUNDLE")


class Plan(NamedTuple):
    """How to run the chain. None of it decides the outputs."""

    timeout: float = 3600  # seconds for each job
    python: str | None = None  # the interpreter that has the SDK
    first: str = "quantize"  # earlier steps must have been submitted before
    again: bool = False  # do not pick up jobs that have finished


def sdk_child(name: str, plan: Plan, scratch: Path, console: Console, host: Mapping[str, str]) -> Child:
    environment = Environment({}, host=host)
    environment.python = plan.python or sys.executable
    environment.variables |= {k: v for k, v in {**os.environ, **host}.items() if k.upper().startswith(_NETWORK)}
    return Child(name, environment, str(scratch), scratch, console)


def run_on_hub(child: Child, plan: Plan, **request: object) -> Json:
    result: Json = child.task("AI Hub", "aihub_steps.run", None, plan=plan._asdict(), **request)
    return result


def describe_profile(profile: Json) -> str:
    layers = ", ".join(f"{count} on {unit}" for unit, count in profile["layers"].items())
    return f"latency {profile['latency_ms']:g} ms; peak memory {profile['memory_mb']:g} MB; layers: {layers}"


def check_budgets(profile: Json, budgets: Json) -> None:
    actual = profile | {"cpu_layers": profile["layers"].get("CPU", 0)}
    if over := [
        f"{name} is {actual[name]:g}, over its budget of {most:g}"
        for name, most in budgets.items()
        if actual[name] > most
    ]:
        raise PrebuiltError(
            f"{'; '.join(over)}\n{describe_profile(profile)}\nchange the model or its options, or the budget"
        )


class AIHubJob(Job):
    def __init__(self, plan: Plan, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.plan, self.settings = plan, self.recipe["aihub"]

    def run(self) -> Json:
        model, outputs = (self.stage.out / name for name in self.declaration.outputs)
        result = self.steps(ORDER, model, outputs)
        facts = {part: result[part] for part in ("device", "toolchain", "sdk", "profile", "agreement")}
        return {"checks": ["agreement", "profile"], **facts}

    def steps(self, wanted: tuple[str, ...], download: Path | None = None, outputs: Path | None = None) -> Json:
        """The steps named, after those that they need."""
        settings, gate = self.settings, Gate(self, self.settings)
        runs_it = bool({"validate", "profile"} & set(wanted))
        prepared = gate.samples(settings.get("samples"), "validate" in wanted) if runs_it else None
        given = settings.get("input_specs", {})
        result = run_on_hub(
            sdk_child(self.name, self.plan, self.stage.path, self.console, self.host),
            self.plan,
            settings=settings,
            last=wanted[-1] if wanted in (("quantize",), ("compile",)) else "inference" if runs_it else "compile",
            source={"path": gate.source, "digest": model_digest(self.recipe), "external": gate.graph.external},
            # In the graph's own order, which the service goes by.
            specs=[
                [n, gate.interface[n].shape, given.get(n, ("", ""))[1] or v.dtype] for n, v in gate.graph.inputs.items()
            ],
            calibration=gate.samples(settings["calibration"], False) if "calibration" in settings else None,
            samples=prepared,
            output_names=list(gate.graph.outputs),
            outputs=outputs or gate.scratch() / "outputs.npz",
            download=download,
        )
        if prepared and "validate" in wanted:
            precision = "int8" if "calibration" in settings or gate.graph.is_quantised else "float16"
            result["agreement"], table = gate.judge(prepared, result["outputs"], precision)
            self.console.say(table)
        if "profile" in wanted:
            check_budgets(result["profile"], settings.get("budgets", {}))
            self.console.say(f"{self.name}: {describe_profile(result['profile'])}")
        return result
