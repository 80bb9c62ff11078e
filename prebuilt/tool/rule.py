"""One declaration in SCons's graph.

SCons's signatures never decide anything here: they trust mtimes, and a fresh clone has none. The outputs
depend on a gate that asks for the verdict, and the action asks again before it does anything.
"""

import functools
import os
from typing import Any, NamedTuple

from SCons.Action import Action
from SCons.Builder import Builder
from SCons.Node import NodeList
from SCons.Node.Python import Value

from prebuilt.core import files, recipe, verdict
from prebuilt.core.errors import PrebuiltError, UsageError, explain
from prebuilt.inputs.assess import Assessment, assess
from prebuilt.inputs.declaration import Declaration, name_in_tree
from prebuilt.tool import command_line, nodes
from prebuilt.tool.run import ALL, Run, failure


class Named(NamedTuple):
    """An input that the SConscript names."""

    node: Any
    role: str
    part: str = ""  # the part of the recipe that holds its name, if any

    def actual(self) -> Any:
        """In a VariantDir a file is either generated there, or is read from the source tree."""
        return self.node if self.node.has_builder() else self.node.srcnode()


class Rule:
    def __init__(self, run: Run, env: Any, declaration: Declaration, folder: Any, named: list[Named]) -> None:
        self.run, self.env, self.named = run, env, named
        self._partial = declaration
        self.command: str | None = None
        self.samples: list[Any] = []
        self.make_job: Any = None  # for a build that is not tinygrad's
        self._assessed: tuple[object, Assessment | None] = (None, None)

        suffix = files.MANIFEST if declaration.chunk else ""
        self.nodes = NodeList(folder.srcnode().File(name + suffix) for name in declaration.outputs)
        if (declaration.folder, declaration.name) in run.rules or any(node.has_builder() for node in self.nodes):
            raise UsageError(
                f"{declaration.name} is declared twice in {folder}; give one of them another out_dir or name"
            )
        run.rules[declaration.folder, declaration.name] = self

        gate = Value(f"prebuilt verdict on {os.path.relpath(declaration.folder, run.root)}/{declaration.name}")
        gate.Decider(self._needs_action)
        _BUILDER(nodes.environment(env), self.nodes, [gate])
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

    def ask_for_agreement(self, samples: Any, thresholds: Any) -> None:
        from prebuilt.core.agreement import check_thresholds

        demand = {"samples": ""} | recipe.without_defaults({"thresholds": check_thresholds(thresholds or {})})
        if samples:
            self.samples = self.env.arg2nodes(samples, self.env.fs.Entry)
            demand["samples"] = name_in_tree(self.run.root, self.samples[0].srcnode().abspath)
        self._partial = self._partial._replace(qualification=demand)

    @functools.cached_property
    def declaration(self) -> Declaration:
        """Completed after every SConscript is read: only then is it known which inputs are generated."""
        settings, named, generated = dict(self._partial.settings), {}, set()
        for each in self.named:
            name = name_in_tree(self.run.root, each.actual().abspath)
            named[name] = each.role
            if each.part:
                settings[each.part] = name
            if nodes.stored(each.actual()).has_builder():
                generated.add(name)
        if generated:
            settings["generated"] = sorted(generated)
        if self.command is not None:
            sources = [each.actual() for each in self.named if not each.part]
            settings["command"] = command_line.expand(self.env, self.command, settings["outputs"], sources)
        return self._partial._replace(settings=settings, named=named | self._partial.named)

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
        return [each for each in self.named if nodes.stored(each.actual()).has_builder()]

    def found_inputs(self) -> list[str]:
        found = self.assessment()
        named = recipe.inputs(found.facts.recipe, "onnx", "external", "script", "import", "source") if found else {}
        return [self.declaration.path(name) for name, digest in named.items() if digest]

    def _needs_action(self, *_: Any) -> bool:
        found = self.assessment()
        is_fresh = found and found.verdict.state == verdict.FRESH
        is_asked = self.run.option("mode") == "force" or self.run.option("adopt") or self.run.option("push")
        return not is_fresh or is_asked or self.run.snapshot.has_stage(self._partial.folder)

    def act(self) -> Any:
        from prebuilt import remote
        from prebuilt.jobs.build import Build, Options

        run = self.run
        host = {name: os.pathsep.join(map(str, self.env.Flatten(value))) for name, value in self.env["ENV"].items()}
        try:
            if run.option("adopt"):
                from prebuilt.jobs.adopt import adopt

                adopt(self.declaration, run.digests, run.console)
                return None
            options = Options(
                mode=run.option("mode"),
                replace=run.option("replace"),
                strict=run.was_named(self.nodes),
                host=host,
                shared=run.shared_store(self.env),
                push=run.option("push"),
                make_job=self.make_job or remote.job_maker(run.setting(self.env, "on", has_option=True)),
            )
            Build(self.declaration, options, run.digests, run.console).run()
        except (PrebuiltError, OSError) as error:
            return failure(explain(error))
        finally:
            run.forget()
        return None


def _act(target: list[Any], source: list[Any], env: Any) -> Any:
    return target[0].attributes.prebuilt.act()


def _announce(target: list[Any], source: list[Any], env: Any) -> str | None:
    """The action speaks for itself. Under -n it does not run, so the verdict is printed for it."""
    rule = target[0].attributes.prebuilt
    if custom := env.subst("$PREBUILTCOMSTR", target=target, source=[each.actual() for each in rule.named]):
        return str(custom)
    if not env.GetOption("no_exec"):
        return None
    found = rule.assessment()
    return f"prebuilt: {rule.declaration.label} is {found.verdict.summary() if found else 'unreadable'}"


_BUILDER = Builder(action=Action(_act, _announce), target_scanner=nodes.SCANNER)
