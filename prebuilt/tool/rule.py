"""One declaration in SCons's graph.

SCons's signatures never decide anything here: they trust mtimes, and a fresh clone has none. The outputs
depend on a node that asks for the verdict, and the action asks again before it does anything.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from SCons.Action import Action
from SCons.Builder import Builder
from SCons.Node import NodeList
from SCons.Node.Python import Value
from SCons.Scanner import ScannerBase

from prebuilt.errors import PrebuiltError, UsageError, explain
from prebuilt.kinds import Spec
from prebuilt.records import recipe
from prebuilt.records.recipe import Role
from prebuilt.records.verdict import State
from prebuilt.scan.declaration import Declaration, name_in_tree
from prebuilt.storage import files
from prebuilt.tool import nodes
from prebuilt.tool.run import ALL, Run, failure
from prebuilt.tool.scons import Environment, Failure, Node
from prebuilt.verify.assess import Assessment, assess


class Named(NamedTuple):
    """An input that the SConscript names."""

    node: Node
    role: Role

    def actual(self) -> Node:
        """In a VariantDir a file is either generated there, or is read from the source tree."""
        return self.node if self.node.has_builder() else self.node.srcnode()

    def name(self, root: str) -> str:
        return name_in_tree(root, self.actual().abspath)

    def is_generated(self) -> bool:
        return bool(nodes.stored(self.actual()).has_builder())


class Asked(NamedTuple):
    """What a builder was given. Which inputs are generated is known only after every SConscript is read, and so
    are their names: until then the declaration lacks them, and the spec cannot be made."""

    declaration: Declaration
    make_spec: Callable[[], Spec]
    folder: Node
    named: Sequence[Named]
    samples: Sequence[Node] = ()
    work_groups: Named | None = None


class Rule:
    def __init__(self, env: Environment, asked: Asked) -> None:
        self.run, self.env, self.asked = Run.of(env), env, asked
        self._assessed: tuple[object, Assessment | None] = (None, None)
        run, declaration, folder = self.run, asked.declaration, asked.folder
        suffix = files.MANIFEST if declaration.chunk else ""
        self.nodes = NodeList(folder.srcnode().File(name + suffix) for name in declaration.outputs)
        if (declaration.folder, declaration.name) in run.rules or any(node.has_builder() for node in self.nodes):
            raise UsageError(
                f"{declaration.name} is declared twice in {folder}", "give one of them another out_dir or name"
            )
        run.rules[declaration.folder, declaration.name] = self
        verdict = Value(f"prebuilt verdict on {os.path.relpath(declaration.folder, run.root)}/{declaration.name}")
        verdict.Decider(self._needs_action)
        _BUILDER(nodes.environment(env), self.nodes, [verdict])
        if "tinygrad" in declaration.settings:
            env.Depends(self.nodes, nodes.tinygrad(run, declaration))
        for node in self.nodes:
            node.attributes.prebuilt = self
            node.Decider(nodes.output_changed)
        env.Precious(self.nodes)
        env.NoClean(self.nodes)
        env.NoCache(self.nodes)  # a CacheDir hit is unverified, and a partial one deletes even precious files
        env.Alias(ALL, self.nodes)
        if folder.srcnode() is not folder:
            env.Depends(folder, self.nodes)

    @functools.cached_property
    def spec(self) -> Spec:
        return self.asked.make_spec()

    @functools.cached_property
    def declaration(self) -> Declaration:
        partial, root = self.asked.declaration, self.run.root
        settings = partial.settings | self.spec.to_recipe()
        if self.asked.work_groups:
            settings["work_groups"] = self.asked.work_groups.name(root)
        if self._generated:
            settings["generated"] = sorted({each.name(root) for each in self._generated})
        named = {each.name(root): each.role for each in self.asked.named}
        return partial._replace(settings=settings, named={**named, **partial.named})

    def assessment(self) -> Assessment | None:
        """None where the action has an error to report. SCons asks often, and before inputs are generated."""
        moment = self.run.snapshot, [nodes.stored(each.actual()).get_state() for each in self._generated]
        if self._assessed[0] != moment:
            try:
                found = assess(self.declaration, self.run.snapshot, runs_here=True)
            except (PrebuiltError, OSError):
                found = None
            self._assessed = moment, found
        return self._assessed[1]

    @functools.cached_property
    def _generated(self) -> list[Named]:
        return [each for each in self.asked.named if each.is_generated()]

    def dependencies(self) -> list[Node]:
        """The ONNX files with their external data, and the scripts with their imports.

        An absent input is left out: SCons would stop at it, and a release has no ONNX.
        """
        inputs = [each.actual() for each in self.asked.named]
        if found := self.assessment():
            roles = (role for role in Role if role is not Role.SAMPLES)
            present = (name for name, digest in recipe.inputs(found.facts.recipe, *roles).items() if digest)
            inputs += [nodes.file(self.env, self.run.root, name) for name in present]
        inputs += [each.srcnode() for each in self.asked.samples if each.srcnode().has_explicit_builder()]
        return [each for each in dict.fromkeys(map(nodes.stored, inputs)) if each.has_builder() or each.exists()]

    def _needs_action(self, *_: object) -> bool:
        found = self.assessment()
        if not found or found.verdict.state is not State.FRESH:
            return True
        if self.run.option("mode") == "force" or self.run.option("adopt") or self.run.option("push"):
            return True
        return self.run.snapshot.has_stage(self.declaration.folder)

    def act(self) -> Failure | None:
        from prebuilt.build.adopt import adopt
        from prebuilt.build.build import Build
        from prebuilt.tool.build_options import options_for

        run = self.run
        try:
            if run.option("adopt"):
                adopt(self.declaration, run.digests, run.console)
            else:
                options = options_for(run, self.env, self.nodes)
                Build(self.declaration, self.spec, options, run.digests, run.console).run()
        except (PrebuiltError, OSError) as error:
            return failure(explain(error))
        finally:
            run.forget()
        return None


def _rule_of(node: Node) -> Rule:
    rule: Rule = node.attributes.prebuilt
    return rule


def _act(target: list[Node], source: list[Node], env: Environment) -> Failure | None:
    return _rule_of(target[0]).act()


def _announce(target: list[Node], source: list[Node], env: Environment) -> str | None:
    """The action speaks for itself. Under -n it does not run, so the verdict is printed for it."""
    rule = _rule_of(target[0])
    if custom := env.subst("$PREBUILTCOMSTR", target=target, source=[each.actual() for each in rule.asked.named]):
        return str(custom)
    if not env.GetOption("no_exec"):
        return None
    found = rule.assessment()
    return f"prebuilt: {rule.declaration.label} is {found.verdict.summary() if found else 'unreadable'}"


_SCANNER = ScannerBase(lambda node, env, path: _rule_of(node).dependencies(), "prebuilt inputs")
_BUILDER = Builder(action=Action(_act, _announce), target_scanner=_SCANNER)
