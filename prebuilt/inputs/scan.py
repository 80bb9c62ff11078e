"""From a declaration to its recipe: find every input, and hash it."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from prebuilt.core import files, recipe
from prebuilt.core.errors import NotOnnxError, PrebuiltError
from prebuilt.core.protocol import ROOT
from prebuilt.inputs import imports, tinygrad_tree
from prebuilt.inputs.declaration import Declaration, is_inside, name_in_tree, role_of
from prebuilt.inputs.snapshot import Snapshot


class Scan(NamedTuple):
    recipe: recipe.Recipe
    faults: tuple[str, ...]
    pointers: tuple[str, ...]
    package: str | None  # the tinygrad that was hashed


def scan(declaration: Declaration, recorded: recipe.Recipe, snapshot: Snapshot) -> Scan:
    """`recorded` supplies the names that cannot be found because the file that holds them is absent."""
    present, faults, package = dict(declaration.settings), [], None
    if "tinygrad" in present and declaration.shipped and not declaration.tinygrad:
        present["tinygrad"] = recorded.get("tinygrad", {})
    elif "tinygrad" in present:
        try:
            package = tinygrad_tree.find_package(declaration.tinygrad)
            digests = snapshot.tinygrad(package, present["tinygrad"].get("scope"))
        except PrebuiltError as error:
            faults.append(str(error))
            digests = {}
        present["tinygrad"] = present["tinygrad"] | {"files": digests}

    inputs: dict[str, dict[str, str | None]] = {}
    pointers, seen = [], set()

    def add(name: str, role: str) -> None:
        if name in seen:
            return
        seen.add(name)
        digest = None
        try:
            if role == "samples":
                from prebuilt.core import sample_manifest

                digest = sample_manifest.identity(declaration.path(name), snapshot.digests)
            else:
                digest, is_pointer = snapshot.digests.of_input(declaration.path(name))
                pointers.extend([name] * is_pointer)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except PrebuiltError as error:
            faults.append(str(error))
        except OSError as error:
            faults.append(f"{name}: {error.strerror}; name a readable file")
        inputs.setdefault(role, {})[name] = digest

    for name, role in declaration.named.items():
        add(name, role)
    for name in _named_in_command(declaration, recorded):
        add(name, role_of(name))
    is_release = declaration.shipped or not all(recipe.inputs({"inputs": inputs}, "onnx", "script").values())

    for name, digest in inputs.get("onnx", {}).items():
        if digest and name not in pointers:
            try:
                for external in _external_data(declaration, name, snapshot):
                    add(external, "external")
            except NotOnnxError:
                pass  # its digest is all there is to know, and a compile will say what is wrong with it
            except PrebuiltError as error:
                faults.append(str(error))
    for script in [name for name, digest in inputs.get("script", {}).items() if digest]:
        for name in imported_by(declaration, script, package, snapshot):
            add(name, "import")
    hidden = ["external", "import"] if is_release else ["external"] if pointers else []
    for role in hidden:
        for name in recipe.inputs(recorded, role):
            add(name, role)
    if inputs:
        present["inputs"] = inputs
    if "checksums" in present:
        from prebuilt.inputs import publisher

        faults += publisher.faults(declaration, present)
    return Scan(present, tuple(faults), tuple(pointers), package)


def _external_data(declaration: Declaration, name: str, snapshot: Snapshot) -> list[str]:
    def read(_: list[str]) -> list[str]:
        from prebuilt.inputs import onnx

        return onnx.read(path, name).external

    path = declaration.path(name)
    locations = snapshot.digests.remember("external", files.parts(path), read)
    return [os.path.join(os.path.dirname(name), location) for location in locations]


def import_path(declaration: Declaration, package: str | None) -> list[str]:
    """The folders of the tree that a child searches. tinygrad's scripts import from their checkout."""
    folders = [declaration.path(name) for name in declaration.import_path]
    if package and "path" in declaration.settings["tinygrad"]:
        folders.append(os.path.dirname(package))
    return folders


def reached_by(
    declaration: Declaration, script: str, package: str | None, snapshot: Snapshot, cut: bool
) -> dict[str, str]:
    ignored = list(declaration.settings.get("ignore_imports", ())) if cut else []
    if "tinygrad" in declaration.settings:
        ignored.append("tinygrad")
    return snapshot.imports(declaration.path(script), import_path(declaration, package), ignored)


def imported_by(
    declaration: Declaration, script: str, package: str | None, snapshot: Snapshot, cut: bool = True
) -> list[str]:
    paths = set(reached_by(declaration, script, package, snapshot, cut).values())
    return sorted(
        os.path.relpath(path, declaration.root) for path in paths - {os.path.realpath(declaration.path(script))}
    )


def _named_in_command(declaration: Declaration, recorded: recipe.Recipe) -> Iterator[str]:
    """Files that the command names are inputs, whether or not they were listed as sources."""
    if "command" not in declaration.settings:
        return
    import shlex

    try:
        words = shlex.split(declaration.settings["command"])
    except ValueError:
        return  # the shell will say what is wrong with it
    known = recipe.inputs(recorded)
    outputs = {os.path.join(declaration.folder, name) for name in declaration.outputs}
    for before, word in zip(["", *words], words, strict=False):
        paths = [declaration.path(word.rpartition("=")[2].replace(ROOT, os.curdir))]
        if before == "-m":
            folders = [declaration.root, *import_path(declaration, None)]
            paths += [path for path, _ in imports.resolve([*word.split("."), "__main__"], folders)]
        for path in paths:
            name = name_in_tree(declaration.root, path)
            if is_inside(name) and declaration.path(name) not in outputs and (files.exists(path) or name in known):
                yield name
