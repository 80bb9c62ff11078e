"""Takes over one SConscript."""

import os
from collections.abc import Callable

import SCons.Script

from prebuilt import machine
from prebuilt.errors import PrebuiltError
from prebuilt.records import check_file
from prebuilt.tool.run import LIST, Run
from prebuilt.tool.scons import Argument, Environment
from prebuilt.tool.select import Selection
from prebuilt.tool.takeover import choosing, declaring, finding, left_rules, old_records, sandbox, tidying
from prebuilt.tool.takeover.choosing import Choice
from prebuilt.tool.takeover.declaring import DEVICE, PC
from prebuilt.tool.takeover.describing import HostRule, describe
from prebuilt.tool.takeover.recording import Recording
from prebuilt.tool.takeover.settings import ForkSettings, naming_files

Read = Callable[[dict[str, Argument]], Argument]  # reads the file, with these exports laid over its own


class Takeover:
    def __init__(self, env: Environment, path: str, text: str) -> None:
        self.env, self.run, self.text = env, Run.of(env), text
        self.name = os.path.relpath(path, env.fs.Top.abspath)
        self.settings = self.run.once("settings", lambda: ForkSettings(self.run.root))
        self.is_device = machine.is_device() and machine.has_gpu("QCOM")

    def read(self, read: Read) -> Argument:
        """Read the file as a device would, then as this machine does, so this machine's side effects come last."""
        theirs = [] if self.is_device else self._read_as_a_device(read)
        recording = Recording()
        result = recording.read(lambda: read({}))
        ours = sandbox.run(lambda inside: describe(recording, inside, self.env))
        settled, excluded = self._keep_in_place(ours if self.is_device else theirs, ours)
        excluded = ({} if self.is_device else choosing.one_sided(ours, theirs)) | excluded
        here = choosing.choose([rule for rule in ours if not settled & set(rule.paths)], self.settings, excluded)
        there = choosing.choose([rule for rule in theirs if not settled & set(rule.paths)], self.settings, here.left)
        for call, rule in zip(recording.calls, ours, strict=True):
            if here.left.keys() & rule.paths:
                call.declare()
                left_rules.keep_from_links(call, rule, {path for each in here.taken for path in each.paths})
        committed = declaring.for_the_gpu((here if self.is_device else there).taken)
        local = [rule for rule in here.taken if not (self.is_device and rule in committed)]
        with naming_files(self.name):
            selections = self._declare(committed, local, there)
        for call, rule in zip(recording.calls, ours, strict=True):
            links = [each.nodes for each in selections if each.folder == os.path.realpath(rule.folder)]
            declaring.stand_for(self.env, call.targets, links)
        for postponed in recording.postponed:
            postponed()
        self._tell(committed, local, there.left, settled)
        return result

    def _read_as_a_device(self, read: Read) -> list[HostRule]:
        """The rules that a device would declare.

        If the file fails on our fake device markers, it is read again without them.
        """
        fault = ""
        for with_markers in (True, False):

            def attempt(inside: sandbox.Sandbox, with_markers: bool = with_markers) -> list[HostRule]:
                from prebuilt.tool.takeover import pretence

                pretence.begin(inside, self.env.fs.Top.abspath, self.text, with_markers)
                (recording := Recording()).read(lambda: read({"arch": finding.device_arch(self.run.root)}))
                return describe(recording, inside, self.env)

            try:
                return sandbox.run(attempt)
            except PrebuiltError as error:
                fault = error.cause
        self.run.unknown.append(f"{self.name} cannot be read as a device would ({fault}); build and verify on one")
        self.run.console.warn(f"warning: {self.run.unknown[-1]}")
        return []

    def _keep_in_place(self, devices: list[HostRule], ours: list[HostRule]) -> tuple[set[str], dict[str, str]]:
        """Handle models with old records.

        Returns the outputs that were declared here, and those that are left to SCons.
        """
        settled: set[str] = set()
        excluded: dict[str, str] = {}
        for folder, spec, name in old_records.recorded_in_place(self.run, [*devices, *ours]):
            paths = [os.path.join(folder, output) for output in spec.outputs]
            taken = choosing.choose(devices, self.settings, {}).taken
            with naming_files(self.name):
                is_declared = old_records.declare(self.env, folder, name, taken, self.settings)
            if is_declared:
                settled.update(paths)
            else:
                excluded |= dict.fromkeys(paths, f"the {check_file.NAME} beside it is kept by the fork's own rules")
        return settled, excluded

    def _declare(self, committed: list[HostRule], local: list[HostRule], there: Choice) -> list[Selection]:
        env, selections = self.env, []
        shipped = {path: DEVICE for rule in committed for path in rule.paths}
        own = shipped | {path: declaring.local_folder(rule) for rule in local for path in rule.paths}
        for folder in dict.fromkeys(map(os.path.dirname, own)):
            first, second = (
                [r for r in rules if os.path.dirname(r.paths[0]) == folder] for rules in (committed, local)
            )
            device = tuple(declaring.declare(env, rule, shipped, self.settings) for rule in first)
            made = [(declaring.declare(env, rule, own, self.settings), shipped.keys() & rule.paths) for rule in second]
            rivals = tuple(rule for rule, overlap in made if overlap)
            groups = [device, rivals, *((rule,) for rule, overlap in made if not overlap)]
            selections.append(Selection(env, env.Dir(declaring.node_at(env, folder)), list(filter(None, groups))))
            for rule in device:
                env.AddPostAction(rule.nodes, env.Action(tidying.tell_git, None))
            tidying.bring_along(env, selections[-1], self.name)
            # On a device, remove nothing: it may declare fewer builds than are committed for all devices.
            homes = [home for home, rules in ((DEVICE, first), (PC, second)) if rules and not self.is_device]
            tidying.remove_undeclared(env, selections[-1], homes, there.left, self.text)
        return selections

    def _tell(self, committed: list[HostRule], local: list[HostRule], left: dict[str, str], settled: set[str]) -> None:
        folder = os.path.realpath(os.path.join(self.run.root, os.path.dirname(self.name)))
        if LIST not in map(str, SCons.Script.COMMAND_LINE_TARGETS):
            for path, reason in left.items():
                if reason not in choosing.NO_NEWS:
                    self.run.console.say(f"{os.path.relpath(path, self.run.root)} is left to SCons: {reason}")
            return
        fates = {path: "taken, for this machine only" for rule in local for path in rule.paths}
        fates |= {path: "taken" for rule in committed for path in rule.paths}
        fates |= dict.fromkeys(settled, "taken, and kept where its record is")
        fates |= {path: f"left to SCons: {reason}" for path, reason in left.items()}
        lines = [f"  {os.path.relpath(path, folder)}: {fate}" for path, fate in sorted(fates.items())]
        print(self.name, *(lines or ["  no rules, as it stands"]), sep="\n")
