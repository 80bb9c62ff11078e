"""Reads an SConscript, and holds back its Command calls until it is known which of them are taken."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import SCons.Script
from SCons.Node import NodeList

from prebuilt.tool.scons import Argument, Environment, Node, Nodes

_ADDED_ACTIONS = ("AddPreAction", "AddPostAction")


class CommandCall(NamedTuple):
    env: Environment
    folder: Node  # that its relative names start from
    targets: list[Node]
    source: Argument
    action: Argument
    keywords: dict[str, Argument]

    def declare(self) -> None:
        """Make the Command call that the SConscript asked for."""
        before = self.env.fs.getcwd()
        self.env.fs.chdir(self.folder, False)
        self.env.Command(self.targets, self.source, self.action, **self.keywords)
        self.env.fs.chdir(before, False)


class Recording:
    def __init__(self) -> None:
        self.calls: list[CommandCall] = []
        self.with_added_actions: set[Node] = set()
        self.postponed: list[Callable[[], object]] = []  # SCons drops an action added before the target's builder

    def read(self, read: Callable[[], Argument]) -> Argument:
        """Read the SConscript, recording Command calls.

        We patch the class, since the file may clone or make an Environment.
        """
        methods = {"Command": self._command} | {name: functools.partial(self._added, name) for name in _ADDED_ACTIONS}
        for name, method in methods.items():
            SCons.Script.AddMethod(SCons.Script.Environment, _as_function(method, name))
        try:
            return read()
        finally:
            for name in methods:
                delattr(SCons.Script.Environment, name)  # the base class has the real one

    def _command(
        self, env: Environment, target: Argument, source: Argument, action: Argument, **more: Argument
    ) -> Nodes:
        # The target is named after its source, so leave it to SCons.
        if not env.Flatten(target or []) or "$" in str(target):
            return SCons.Environment.Base.Command(env, target, source, action, **more)
        targets = list(dict.fromkeys(env.arg2nodes(target, more.get("target_factory", env.fs.Entry))))
        # Copy the lists, since the SConscript may change them later.
        source, action = (list(each) if isinstance(each, list) else each for each in (source, action))
        self.calls.append(CommandCall(env, env.fs.getcwd(), targets, source, action, more))
        return NodeList(targets)

    def _added(self, name: str, env: Environment, files: Argument, action: Argument) -> Nodes:
        nodes = env.arg2nodes(files, env.fs.Entry)
        self.with_added_actions.update(nodes)
        self.postponed.append(lambda: getattr(env, name)(nodes, action))
        return nodes


def _as_function(method: Callable[..., Nodes], name: str) -> Callable[..., Nodes]:
    def function(*arguments: Argument, **keywords: Argument) -> Nodes:
        return method(*arguments, **keywords)

    function.__name__ = name  # AddMethod's own renaming fails on a closure
    return function
