"""Declares the rules that were taken: the device's in qcom/, this machine's own beside it, and links to one of them."""

import os
import re
import shlex
from collections.abc import Mapping

from prebuilt.inputs.declaration import role_of
from prebuilt.kinds.command import CommandSpec
from prebuilt.protocol import STAGE
from prebuilt.records import flags
from prebuilt.records.recipe import Recipe
from prebuilt.storage import files
from prebuilt.tool import actions, command_line, keywords
from prebuilt.tool.asked import Named
from prebuilt.tool.asking import ask, with_qualification
from prebuilt.tool.rule import Rule
from prebuilt.tool.run import Run
from prebuilt.tool.scons import Environment, Node
from prebuilt.tool.takeover.choosing import named_flags
from prebuilt.tool.takeover.describing import HostRule, real_name
from prebuilt.tool.takeover.settings import ForkSettings, RuleSettings

DEVICE, PC, USB = "qcom", "cpu", "usbgpu"
_GPU = "QCOM"
_PATHS = ("PATH", "PYTHONPATH", "HOME")


def for_the_gpu(rules: list[HostRule]) -> list[HostRule]:
    """Those of a device's rules whose outputs can be committed. A command that names no device gets the GPU there."""
    chosen, others = [], set[str]()
    for rule in rules:
        if flags.target(named_flags(rule)).partition(":")[0] in ("", _GPU) and not rule.reads & others:
            chosen.append(rule)
        else:
            others.update(rule.paths)
    folders = {rule.folder for rule in chosen if _compiles_kernels(rule)}
    return [rule for rule in chosen if rule.folder in folders]


def _compiles_kernels(rule: HostRule) -> bool:
    is_metadata = all(name.endswith("_metadata.pkl") for name in rule.outputs)
    return bool(flags.target(named_flags(rule))) or not (rule.text or is_metadata)


def local_folder(rule: HostRule) -> str:
    return USB if flags.has_own_driver(named_flags(rule)) else PC


def node_at(env: Environment, path: str) -> Node:
    """SCons has one node for each spelling of a path, and its own starts at the top folder."""
    return env.fs.Entry(os.path.join(env.fs.Top.abspath, os.path.relpath(path, Run.of(env).root)))


def declare(env: Environment, rule: HostRule, homes: Mapping[str, str], settings: ForkSettings) -> Rule:
    """`homes` says, for each output of the rule's reading, in which folder below its own it is kept."""
    home, chosen = homes[rule.paths[0]], settings.of(rule.paths)
    rule = _with_flags(env, rule, chosen if home == DEVICE else RuleSettings(), home == DEVICE)
    lifted = actions.lift(env, actions.joined([actions.CommandStep(line) for line in rule.lines]).replace("$", "$$"))
    given = _keywords(chosen, home == DEVICE) | {"tinygrad": False if rule.text else None}
    env, values = keywords.resolve(env, given, keywords.COMMAND)
    values["flags"] = {name: value for name, value in rule.variables.items() if name not in _PATHS} | lifted.flags
    variables = env["ENV"] | {name: rule.variables[name] for name in _PATHS if name in rule.variables}
    env = env.Override({"ENV": variables})
    if python_path := actions.lift(env, rule.lines[0].replace("$", "$$")).python_path:
        env = env.Override({"ENV": variables | {"PYTHONPATH": python_path}})

    inputs = [_input(env, path, homes) for path in rule.sources if not os.path.isdir(path)]
    has_siblings = any(os.path.dirname(path) == os.path.dirname(rule.paths[0]) for path in rule.reads & homes.keys())
    spec = _spec(env, rule, lifted.line.replace("$$", "$"), has_siblings)
    name, folder = os.path.splitext(rule.outputs[0])[0], node_at(env, os.path.dirname(rule.paths[0]))
    named = [Named(node, role_of(node.name)) for node in inputs]
    asked = ask(env, values, name, env.Dir(folder).Dir(home), Recipe(outputs=rule.outputs), lambda: spec, named)
    declaration = asked.declaration._replace(chunked=rule.chunked, cores=lifted.cores)
    asked = asked._replace(declaration=declaration, is_text=bool(rule.text))
    made = Rule(env, with_qualification(env, values, given, asked))
    env.Depends(made.nodes, [env.Dir(path) for path in rule.sources if os.path.isdir(path)])
    env.Requires(made.nodes, list(rule.prerequisites))
    return made


def _keywords(chosen: RuleSettings, is_committed: bool) -> keywords.Values:
    given: keywords.Values = {"profile": None, "commit": is_committed, "chunk": False, "qualify": "replay"}
    given |= {"ignore": chosen.ignore, "ignore_imports": chosen.ignore_imports}
    if is_committed:
        given |= {"qualify": chosen.qualify, "thresholds": chosen.thresholds}
        paths = {"samples": chosen.samples, "work_groups": chosen.work_groups}
        given |= {keyword: path and os.path.join("#", path) for keyword, path in paths.items()}
    return given


def _with_flags(env: Environment, rule: HostRule, chosen: RuleSettings, is_committed: bool) -> HostRule:
    """Its `variables` become those that are flags, and the paths. The fork's added flags win over its command's."""
    if rule.text:
        escaped = rule.text.replace("\\", "\\\\").replace("\n", "\\n")
        return rule._replace(lines=[f"printf %b {shlex.quote(escaped)} > {STAGE}/{rule.outputs[0]}"], variables={})
    inherited = {*os.environ.items(), *((name, str(value)) for name, value in env["ENV"].items())}
    variables = {name: value for name, value in rule.variables.items() if (name, value) not in inherited}
    if device := named_flags(rule).get("DEV") or (is_committed and _compiles_kernels(rule) and _GPU):
        variables["DEV"] = device
    added, lines = flags.parse(chosen.flags) if _compiles_kernels(rule) else {}, list(rule.lines)
    for name, value in added.items():
        said = f"{name}={shlex.quote(value)}".replace("\\", "\\\\")
        lines = [re.sub(rf"(?<![^\s(;]){name}=\S*", said, line) for line in lines]
    return rule._replace(lines=lines, variables=variables | added)


def _input(env: Environment, path: str, homes: Mapping[str, str]) -> Node:
    """What another taken rule makes is read from the same machine's build, whichever is selected."""
    folder, name = os.path.split(real := real_name(path))
    return env.File(node_at(env, os.path.join(folder, homes[real], name)) if real in homes else path)


def _spec(env: Environment, rule: HostRule, line: str, has_siblings: bool) -> CommandSpec:
    command = command_line.portable(env, line)
    places = {rule.folder, os.path.realpath(rule.folder), os.path.relpath(rule.folder, env.fs.Top.abspath)}
    command = command_line.with_outputs_staged(env, command, places, rule.outputs)
    is_told = all(command_line.names_staged(command, name) for name in rule.outputs)
    values = tuple(command_line.portable(env, text) for text in rule.values)
    return CommandSpec(rule.outputs, command, values=values, in_parent=has_siblings or not is_told)


def stand_for(env: Environment, targets: list[Node], links: list[Node]) -> None:
    """The SConscript counts on chunks that a build may not need. Whatever it does with their nodes must not fail."""
    if spare := [node for node in targets if not node.has_builder() and files.whole_name(node.name) != node.name]:
        spare = env.Command(spare, links, env.Action(lambda target, source, env: None, None))
        for keep in (env.Precious, env.NoClean, env.NoCache):
            keep(spare)
