"""PrebuiltAIHub and PrebuiltQuantize."""

import os
from collections.abc import Callable
from typing import Any

from prebuilt.aihub import settings
from prebuilt.inputs.declaration import Declaration
from prebuilt.tool import keywords
from prebuilt.tool.builders import one_file
from prebuilt.tool.rule import Named, Rule
from prebuilt.tool.run import Run


def _rule(env: Any, source: Any, values: dict[str, Any], declare: Callable[..., Declaration]) -> Rule:
    def locate(value: Any) -> str:
        return str(env.arg2nodes(value, env.fs.Entry)[0].srcnode().abspath)

    node, run = one_file(env, source), Run.of(env)
    folder = env.Dir(values["out_dir"]) if values["out_dir"] else node.dir
    declaration = declare(os.path.splitext(node.name)[0], values, run.root, folder.srcnode().abspath, locate)
    rule = Rule(run, env, declaration._replace(chunk=bool(values.get("chunk"))), folder, [Named(node, "onnx")])
    rule.samples = env.arg2nodes([values[part] for part in ("calibration", "samples") if values[part]], env.fs.Entry)
    return rule


def aihub(env: Any, source: Any, **given: Any) -> Any:
    env, values = keywords.resolve(env, given, keywords.AIHUB)
    rule, timeout = _rule(env, source, values, settings.for_aihub), keywords.positive("timeout", values["timeout"])

    def make_job(*arguments: Any) -> Any:
        from prebuilt.aihub.chain import AIHubJob, Plan

        python = values["aihub_python"] or os.environ.get("PREBUILT_AIHUB_PYTHON")
        return AIHubJob(Plan(timeout, python, again=rule.run.option("mode") == "force"), *arguments)

    rule.make_job = make_job
    return rule.nodes


def quantize(env: Any, source: Any, **given: Any) -> Any:
    env, values = keywords.resolve(env, given, keywords.QUANTIZE)
    rule = _rule(env, source, values, settings.for_quantize)

    def make_job(*arguments: Any) -> Any:
        from prebuilt.aihub.quantize import QuantizeJob

        return QuantizeJob(*arguments)

    rule.make_job = make_job
    return rule.nodes
