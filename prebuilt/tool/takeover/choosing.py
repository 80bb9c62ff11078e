"""Chooses which of an SConscript's rules we take over, and says why each other one is left to SCons."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from prebuilt.records import flags
from prebuilt.tool.takeover.describing import HostRule
from prebuilt.tool.takeover.settings import PATH, ForkSettings

NO_MODEL, BY_CHOICE = "it compiles no model", f"{PATH} says so"
PC_ONLY, DEVICE_ONLY = "no device has this rule", "it compiles no model, and no PC has it"
NO_NEWS = (NO_MODEL, BY_CHOICE, PC_ONLY, DEVICE_ONLY)  # expected reasons, which a build does not print
_ASSIGNMENT = re.compile(r"(?<![^\s(;])([A-Z][A-Z0-9_]*)=([\w:+]+)")


class Choice(NamedTuple):
    taken: list[HostRule]
    left: dict[str, str]  # by the path of each output, the reason


def named_flags(rule: HostRule) -> flags.Flags:
    """The rule's flags, with any NAME=value in its commands. That is enough to tell its device."""
    return {**rule.flags, **dict(_ASSIGNMENT.findall(" ".join(rule.lines)))}


def is_model(rule: HostRule) -> bool:
    return any(name.endswith(".pkl") for name in rule.outputs) or any(" DEV=" in f" {line}" for line in rule.lines)


def one_sided(pcs: list[HostRule], devices: list[HostRule]) -> dict[str, str]:
    """The outputs to leave to SCons because only a PC, or only a device, has their rule.

    A model rule that only a PC has may prompt the user, or install its outputs elsewhere. And a PC cannot build on
    what only a device's other rules make.
    """
    here, there = ({path for rule in rules for path in rule.paths} for rules in (pcs, devices))
    models = {path for rule in (*pcs, *devices) if is_model(rule) or rule.text for path in rule.paths}
    only_there = dict.fromkeys(there - here - models, DEVICE_ONLY)
    return dict.fromkeys((here - there) & models, PC_ONLY) | only_there


def choose(rules: list[HostRule], settings: ForkSettings, excluded: Mapping[str, str]) -> Choice:
    """`excluded` has the outputs that are left to SCons whatever their rule is like."""
    left = dict(excluded)
    for rule in rules:
        if reason := _own_reason(rule, rules, settings):
            left = dict.fromkeys(rule.paths, reason) | left
    while more := _dragged_along(rules, left):
        left |= more
    # SCons lets a rule be declared twice, if both are the same.
    taken = [rule for n, rule in enumerate(rules) if not left.keys() & rule.paths and rule not in rules[:n]]
    split = {path for rule in taken for path in rule.paths if os.path.basename(path) in rule.chunked}
    return Choice(
        [
            rule._replace(chunked=tuple(os.path.basename(path) for path in rule.paths if path in split))
            for rule in taken
            if rule.lines or rule.text
        ],
        left,
    )


def _own_reason(rule: HostRule, rules: list[HostRule], settings: ForkSettings) -> str:
    take = settings.of(rule.paths).take
    if take is False:
        return BY_CHOICE
    if not (take or rule.text or is_model(rule)):
        return NO_MODEL
    if rule.fault or rule.lines or rule.text:
        return rule.fault
    compiled = {path for other in rules if other.lines for path in other.paths}
    return "" if compiled.issuperset(rule.paths) else "it splits a file that no command here makes"


def _dragged_along(rules: list[HostRule], left: Mapping[str, str]) -> dict[str, str]:
    taken = [rule for rule in rules if not left.keys() & rule.paths]
    # A rule that is left to SCons builds for this machine only, so no committed build may depend on it, even
    # indirectly.
    ours = {path for rule in taken for path in rule.paths} | {path for path in left if left[path] != NO_MODEL}
    for rule in rules:
        ours.update(rule.paths if rule.reads & ours else ())
    for rule in rules:
        if gone := left.keys() & rule.paths:
            if kept := set(rule.paths) - gone:
                return dict.fromkeys(kept, left[min(gone)])
        elif needed := rule.reads & ours & left.keys():
            return dict.fromkeys(rule.paths, f"it needs {os.path.basename(min(needed))}, which is left to SCons")
        elif rule.text and not any(other.lines and other.folder == rule.folder for other in taken):
            return dict.fromkeys(rule.paths, NO_MODEL)
    return {}
