"""Tidies the folders of taken rules: lets git see the device's builds, and removes a build whose rule is gone."""

import os
import re
from collections.abc import Callable, Collection

from prebuilt.errors import PrebuiltError, explain
from prebuilt.install import git_files
from prebuilt.records import recipe
from prebuilt.records.recipe import Role
from prebuilt.records.record import Record
from prebuilt.storage import files
from prebuilt.tool.run import Run, failure
from prebuilt.tool.scons import Environment, Failure, Nodes
from prebuilt.tool.select import Selection


def tell_git(target: Nodes, source: Nodes, env: Environment) -> None:
    """An SCons action that runs after each committed rule, to write the folder's git settings."""
    if Run.of(env).option("mode") != "frozen":
        git_files.add(target[0].dir.abspath)


def _asks_for_a_set_variable(text: str) -> bool:
    asking = (line for line in text.splitlines() if "environ" in line or "getenv" in line)
    names = {name for line in asking for name in re.findall(r"""["'](\w+)["']""", line)}
    return bool((names - {"PATH", "PYTHONPATH", "HOME"}) & os.environ.keys())


def _names_an_absent_model(text: str, root: str, record: Record) -> bool:
    absent = (name for name in recipe.inputs(record.recipe, Role.ONNX) if not files.exists(os.path.join(root, name)))
    return any(os.path.basename(name).removesuffix(".onnx") in text for name in absent)


def bring_along(env: Environment, selection: Selection, sconscript: str) -> None:
    """Move our folders after upstream has moved an SConscript deeper.

    git does not, since upstream has none of their files.
    """
    run, stranded = selection.run, {}
    for depth in range(1, sconscript.count(os.sep)):
        script, old = (os.path.join(run.root, *name.split(os.sep)[depth:]) for name in (sconscript, selection.name))
        for home in {rule.asked.declaration.folder for rule in selection.rules} if not os.path.exists(script) else ():
            source = os.path.join(old, os.path.basename(home))
            records = (run.record(source, name) for name in run.record_names(source))
            places = {record and record.layout.placement.selected_in for record in records}
            if places == {os.path.relpath(old, run.root)} and not run.record_names(home):
                stranded[source] = home

    def move() -> None:
        from prebuilt.install import relocate

        for source, home in stranded.items():
            relocate.move_folder(source, home)
            run.console.say(f"moved {os.path.relpath(source, run.root)} to {os.path.relpath(home, run.root)}")

    if stranded and run.option("mode") != "frozen":
        env.Requires([rule.nodes for rule in selection.rules], _step(env, selection, move))


def _step(env: Environment, selection: Selection, change: Callable[[], None]) -> Nodes:
    def act(target: Nodes, source: Nodes, env: Environment) -> Failure | None:
        try:
            change()
        except (PrebuiltError, OSError) as error:
            return failure(explain(error))
        finally:
            selection.run.forget()
        return None

    return env.AlwaysBuild(env.Alias(f"prebuilt-{change.__name__}-{selection.name}", [], env.Action(act, None)))


def remove_undeclared(
    env: Environment, selection: Selection, homes: list[str], left: Collection[str], text: str
) -> None:
    """Arrange to remove the builds in `homes` that no rule makes any more. `text` is the SConscript's.

    A build stays if its rule is only left to SCons, or may only be hidden by a condition that is false here.
    """
    run = selection.run

    def undeclared() -> list[tuple[str, Record]]:
        folders = (os.path.join(selection.folder, home) for home in homes)
        return [
            (folder, record)
            for folder in folders
            for name in run.record_names(folder)
            if (folder, name) not in run.rules and (record := run.record(folder, name))
            if record.layout.placement.selected_in and not _names_an_absent_model(text, run.root, record)
            if not any(os.path.join(selection.folder, output) in left for output in record.outputs)
        ]

    def remove() -> None:
        for folder, record in undeclared():  # again, now that every SConscript is read
            _remove(selection, folder, record)

    if run.option("mode") != "frozen" and undeclared() and not _asks_for_a_set_variable(text):
        step = _step(env, selection, remove)
        env.Requires(step, [rule.nodes for rule in selection.rules])
        env.Requires(selection.nodes, step)


def _remove(selection: Selection, folder: str, record: Record) -> None:
    """Remove a build. If a renamed rule now makes some of its files, wait until that rule has been built."""
    from prebuilt.install import relocate

    run = selection.run
    neighbours = (rule for rule in selection.rules if rule.asked.declaration.folder == folder)
    heirs = [rule for rule in neighbours if record.outputs.keys() & rule.asked.declaration.outputs]
    if all((found := rule.assessment()) and found.verdict.ok for rule in heirs):
        kept = {name for rule in heirs for name in rule.asked.declaration.outputs}
        relocate.discard(record, folder, selection.folder, run.console, kept)
        label = os.path.relpath(os.path.join(folder, record.name), run.root)
        run.console.say(f"removed {label}, which no rule makes any more; the cache keeps a copy")
