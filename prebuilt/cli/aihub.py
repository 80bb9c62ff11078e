"""Build for a Snapdragon NPU on Qualcomm AI Hub.

`upload` runs the whole chain and records the result, as env.PrebuiltAIHub does. The other actions run one
step, after any that it needs, and record nothing. A job already submitted for the same inputs is picked up.
"""

import argparse
import functools
import os
import tempfile
import tomllib
from pathlib import Path

from prebuilt.aihub import chain, settings, sources
from prebuilt.cli import building, options
from prebuilt.core import documents, recipe, replaced, stage
from prebuilt.core.digests import Digests
from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError, UsageError, unknown
from prebuilt.inputs.assess import assess
from prebuilt.inputs.declaration import Declaration
from prebuilt.inputs.snapshot import Snapshot
from prebuilt.jobs import obstacles
from prebuilt.jobs.child import Child
from prebuilt.jobs.console import Console

_TEXTS = (
    "model",
    "calibration",
    "samples",
    "out_dir",
    "runtime",
    "from_job",
    "onnx_path",
    "input_name",
    "aihub_python",
)
_TABLES = ("device", "input_specs", "options", "job_names", "budgets", "thresholds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=[*chain.ORDER, "upload"])
    parser.add_argument("model", nargs="?", metavar="MODEL", help="an ONNX file or a model.tar.gz, here or at s3://")
    parser.add_argument("--from-job", metavar="NAME", help="take the model from this SageMaker training job")
    parser.add_argument("--onnx-path", metavar="PATH", help="which ONNX file in the archive")
    parser.add_argument("--config", metavar="FILE.toml", help="the builder's keywords; flags are laid over them")
    parser.add_argument("--device", metavar="NAME")
    parser.add_argument("--device-os", metavar="VERSION")
    parser.add_argument("--device-attribute", action="append", metavar="KEY:VALUE")
    parser.add_argument("--runtime", choices=settings.SUFFIXES, help="default: tflite")
    building.add_arguments(parser)
    steps = "|".join(settings.STEPS)
    parser.add_argument("--options", action="append", default=[], metavar="STEP=TEXT", help=f"for the job of {steps}")
    parser.add_argument("--job-name", action="append", default=[], metavar="STEP=NAME")
    parser.add_argument("--budget", action="append", default=[], metavar="NAME=MOST", help="|".join(settings.BUDGETS))
    parser.add_argument("--timeout", type=options.positive, metavar="SECONDS", help="for each job (default: 3600)")
    parser.add_argument("--from-step", choices=chain.ORDER, help="submit nothing before this step")
    parser.add_argument("--model-id", metavar="ID", help="a model on AI Hub, as the input of the first step")
    parser.add_argument("--output", type=Path, metavar="FILE", help="where download, or validate, writes")


def _from_config(path: str) -> Json:
    try:
        values = tomllib.loads(documents.decode(documents.read_bytes(path), path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: {error}; mend it") from None
    for name in values.keys() - {*_TEXTS, *_TABLES, "timeout"}:
        raise unknown(f"setting in {path}:", name, (*_TEXTS, *_TABLES, "timeout"))
    documents.check_shape(values, {f"{name}?": str for name in _TEXTS} | {"timeout?": documents.Number}, path)
    paths = [name for name in ("model", "calibration", "samples", "out_dir") if "://" not in values.get(name, "://")]
    return values | {name: os.path.join(os.path.dirname(os.path.abspath(path)), values[name]) for name in paths}


def _values(arguments: argparse.Namespace) -> Json:
    device = {"name": arguments.device, "os": arguments.device_os, "attributes": arguments.device_attribute}
    flags = building.given_values(arguments) | recipe.without_defaults(
        {
            name: getattr(arguments, name)
            for name in ("model", "from_job", "onnx_path", "runtime", "timeout", "model_id")
        }
        | {
            "device": recipe.without_defaults(device),
            "options": dict(text.partition("=")[::2] for text in arguments.options),
            "job_names": dict(text.partition("=")[::2] for text in arguments.job_name),
            "budgets": {
                name: most for name, (most,) in options.numbers(arguments.budget, ":", 1, "latency_ms=5").items()
            },
        }
    )
    values: Json = {"runtime": "tflite", "device": None} | (_from_config(arguments.config) if arguments.config else {})
    for name, value in flags.items():
        is_table = name != "device" and isinstance(value, dict) and isinstance(values.get(name), dict)
        values[name] = values[name] | value if is_table else value
    return values


def run(arguments: argparse.Namespace) -> int:
    values, action, console = _values(arguments), arguments.action, Console()
    starts_late = action == "download" or (arguments.model_id and action != "upload")
    first = arguments.from_step or (action if starts_late else "quantize")
    python = values.get("aihub_python") or os.environ.get("PREBUILT_AIHUB_PYTHON")
    plan = chain.Plan(values.get("timeout", 3600), python, first)
    if action == "quantize" and "calibration" not in values:
        raise UsageError("quantize needs samples; add --calibration PATH")
    with tempfile.TemporaryDirectory(prefix="prebuilt-") as scratch:
        child = chain.sdk_child("aihub", plan, Path(scratch), console, {})
        if "model" not in values and "from_job" not in values:
            _by_id_alone(arguments, values, plan, child)
            return 0
        folder = Path(values.get("out_dir", os.curdir)).absolute()
        model = sources.fetch(values.get("model"), values.get("from_job"), values.get("onnx_path"), folder, child)
        console.finished("aihub")
        declaration = building.declare(settings.for_aihub, model, values)
        if action == "upload":
            building.build(declaration, functools.partial(chain.AIHubJob, plan), console)
        else:
            _one_step(arguments, declaration, plan, child)
    return 0


def _one_step(arguments: argparse.Namespace, declaration: Declaration, plan: chain.Plan, child: Child) -> None:
    found, action = assess(declaration, Snapshot(Digests())), arguments.action
    if obstacle := obstacles.unknown_inputs(found) or obstacles.in_lfs(found, inputs=True):
        raise PrebuiltError(obstacle)
    with stage.held(child.scratch, declaration.name, child.console.pause) as staged:
        job = chain.AIHubJob(plan, declaration, found.facts.recipe, None, staged, child.console, {})
        result = staged.out / "result"
        done = job.steps((action,), result if action == "download" else None, result if action == "validate" else None)
        child.console.finished(job.name)
        print(f"model id: {done['model_id']}")
        if action == "download" or (action == "validate" and arguments.output):
            _deliver(result, arguments.output or Path(declaration.outputs[0]), child.console)


def _by_id_alone(arguments: argparse.Namespace, values: Json, plan: chain.Plan, child: Child) -> None:
    action = arguments.action
    if not arguments.model_id or action not in ("compile", "profile", "download"):
        raise UsageError("name a model, or --from-job; with --model-id alone one can only compile, profile or download")
    if action == "download":
        if not arguments.output:
            raise UsageError("say where to write it: --output FILE")
        chain.run_on_hub(
            child, plan, settings={"model_id": arguments.model_id}, last=action, download=child.scratch / "result"
        )
        _deliver(child.scratch / "result", arguments.output, child.console)
        return
    wanted = settings.for_aihub("model", values, os.curdir, os.curdir, os.path.abspath).settings["aihub"]
    specs = [[name, shape, dtype or "float32"] for name, (shape, dtype) in wanted.get("input_specs", {}).items()]
    done = chain.run_on_hub(
        child, plan, settings=wanted, specs=specs, last="inference" if action == "profile" else action
    )
    print(f"model id: {done['model_id']}")
    if action == "profile":
        chain.check_budgets(done["profile"], wanted.get("budgets", {}))
        print(chain.describe_profile(done["profile"]))


def _deliver(result: Path, destination: Path, console: Console) -> None:
    replaced.put_copy(result, destination.absolute(), console.say)
    print(f"wrote {destination}; it is not recorded, as it would be by prebuilt aihub upload")
