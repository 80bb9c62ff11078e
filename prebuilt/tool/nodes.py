"""The scanner, the node for tinygrad, and deciders that look at content."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from SCons.Node.Python import Value
from SCons.Scanner import ScannerBase

from prebuilt.core import digests, documents, files
from prebuilt.core.errors import PrebuiltError
from prebuilt.inputs import tinygrad_tree
from prebuilt.inputs.declaration import Declaration, is_inside

if TYPE_CHECKING:
    from prebuilt.tool.run import Run


def stored(node: Any) -> Any:
    """A chunked file's only node is its manifest."""
    manifest = node.dir.entries.get(node.name + files.MANIFEST)
    if node.has_builder() or not (
        (manifest and manifest.has_builder()) or os.path.exists(node.abspath + files.MANIFEST)
    ):
        return node
    return node.dir.File(node.name + files.MANIFEST)


def _scan(node: Any, env: Any, path: Any) -> list[Any]:
    """The ONNX files with their external data, and the scripts with their imports.

    An absent input is left out: SCons would stop at it, and a release has no ONNX.
    """
    rule = node.attributes.prebuilt
    inputs = [each.actual() for each in rule.named] + [_file(env, rule.run.root, p) for p in rule.found_inputs()]
    inputs += [each.srcnode() for each in rule.samples if each.srcnode().has_explicit_builder()]
    return [each for each in dict.fromkeys(map(stored, inputs)) if each.has_builder() or each.exists()]


def _file(env: Any, root: str, path: str) -> Any:
    name = os.path.relpath(path, root)
    return env.fs.Top.File(os.path.join(os.curdir, name)) if is_inside(name) else env.fs.File(path)


SCANNER = ScannerBase(_scan, "prebuilt inputs")


def environment(env: Any) -> Any:
    """One in which SCons does not hash our inputs a second time: the gate has read them."""
    override = env.Override({"PREBUILT_RULE": True})
    override.__dict__["decide_source"] = override.__dict__["decide_target"] = _is_gone
    return override


def _is_gone(dependency: Any, *_: Any) -> bool:
    return not dependency.exists()


def output_changed(dependency: Any, target: Any, previous: Any, *_: Any) -> bool:
    """For what depends on an output: its joined bytes count, whatever its mtime and the tree's Decider."""
    try:
        parts = files.parts(dependency.abspath.removesuffix(files.MANIFEST))
        digest = dependency.attributes.prebuilt.run.digests.of_parts(parts).digest
    except (PrebuiltError, OSError):
        return True
    dependency.get_ninfo().csig = digest
    return bool(getattr(previous, "csig", None) != digest)


class _Tinygrad(Value):  # type: ignore[misc]
    """All of tinygrad as one node: hundreds would slow every build and bury --tree."""

    def __init__(self, run: Run, folder: str | None, scope: str | None) -> None:
        place = os.path.relpath(folder, run.root) if folder else "installed"
        super().__init__(f"tinygrad ({place}{', whole tree' if scope else ''})")
        self.run, self.folder, self.scope = run, folder, scope

    def get_text_contents(self) -> str:
        try:
            listed = self.run.snapshot.tinygrad(tinygrad_tree.find_package(self.folder), self.scope)
        except (PrebuiltError, OSError):
            listed = {}
        return digests.sha256(documents.canonical(listed))


def tinygrad(run: Run, declaration: Declaration) -> Any:
    key = declaration.tinygrad, declaration.settings["tinygrad"].get("scope")
    if key not in run.tinygrad_nodes:
        run.tinygrad_nodes[key] = _Tinygrad(run, *key)
    return run.tinygrad_nodes[key]
