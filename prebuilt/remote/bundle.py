"""The files of a remote job, by the names that they get in its folder on the far side."""

import os
from pathlib import Path

from prebuilt.core import files, recipe
from prebuilt.core.digests import Digests, of_bytes
from prebuilt.core.documents import Json
from prebuilt.inputs import scan, tinygrad_tree
from prebuilt.inputs.declaration import Declaration, is_inside
from prebuilt.inputs.snapshot import Snapshot

_PLUGIN = Path(__file__).parent.parent


class Bundle:
    def __init__(self) -> None:
        self.paths = {f"plugin/prebuilt/{path.relative_to(_PLUGIN)}": str(path) for path in _PLUGIN.rglob("*.py")}
        self.links: dict[str, str] = {}

    def add(self, folder: str, path: str) -> None:
        """A file in whatever form it has."""
        self.paths |= {os.path.join(folder, os.path.basename(form)): form for form in files.forms(path)}

    def add_tree(self, declaration: Declaration, made_from: recipe.Recipe, package: str, inputs: bool) -> Json:
        """tinygrad, and if asked the inputs. Returns the declaration as the far side needs it."""
        reached: dict[str, str] = {}
        for script in recipe.inputs(made_from, "script") if inputs else ():
            # Uncut: what ignore_imports keeps out of the key is imported all the same.
            reached |= scan.reached_by(declaration, script, package, Snapshot(Digests()), cut=False)
        names = {*recipe.inputs(made_from), *(os.path.relpath(real, declaration.root) for real in reached.values())}
        folder = os.path.relpath(declaration.folder, declaration.root)
        # Deep enough that a name which climbs out of the tree stays in the job's folder.
        root = "tree" + "/_" * max(
            name.split(os.sep).count(os.pardir) for name in (*names, folder, made_from.get("checksums", ""))
        )

        def far(name: str) -> str:
            return os.path.normpath(os.path.join(root, name))

        for name in (*names, *filter(None, [made_from.get("checksums")])) if inputs else ():
            self.add(os.path.dirname(far(name)), declaration.path(name))
        for path in reached:
            for step in (Path(path), *Path(path).parents):
                place = os.path.relpath(step.parent.resolve() / step.name, declaration.root)
                if step.is_symlink() and is_inside(place):
                    target = far(os.path.relpath(step.resolve(), declaration.root))
                    self.links[far(place)] = os.path.relpath(target, os.path.dirname(far(place)))
        settings = declaration.settings["tinygrad"]
        checkout = os.path.relpath(os.path.dirname(package), declaration.root)
        checkout = far(checkout) if "path" in settings and is_inside(checkout) else "installed"
        listed = tinygrad_tree.list_files(package, settings.get("scope"))
        self.paths |= {os.path.join(checkout, name): path for name, path in listed.items()}
        return declaration._asdict() | {"root": root, "folder": far(folder), "tinygrad": checkout, "shipped": False}

    def manifest(self) -> Json:
        known = Digests(_PLUGIN)
        digests = {name: known.remember("bytes", [path], of_bytes) for name, path in self.paths.items()}
        known.save()
        executable = [name for name, path in self.paths.items() if os.stat(path).st_mode & 0o100]
        return {"files": digests, "executable": executable, "links": self.links}
