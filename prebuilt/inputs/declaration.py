"""A declaration: what an SConscript asks for, or what a record says that it asked for."""

import os
from typing import NamedTuple

from prebuilt.core import files, flags, recipe
from prebuilt.core.check_file import Record
from prebuilt.core.documents import Json
from prebuilt.inputs import old_signature, tinygrad_tree

COMPILE3 = "examples/openpilot/compile3.py"
NAMED_ROLES = ("onnx", "script", "source", "samples")  # the other roles, external and import, are found by scanning


class Declaration(NamedTuple):
    name: str
    root: str  # absolute; inputs are named from here
    folder: str  # absolute; holds the outputs and the check file
    settings: Json  # the recipe, less its digests
    named: dict[str, str]  # the role of each input that is named outright
    spelling: str = ""  # of the flags, for the old signature
    import_path: tuple[str, ...] = ()  # PYTHONPATH's folders within the tree
    tinygrad: str | None = None  # absolute; None for the installed package
    chunk: bool | None = None  # None takes the outputs in either form
    qualification: Json | None = None
    shipped: bool = False  # in a release archive: any input may be absent, and tinygrad counts only if it is named

    @property
    def outputs(self) -> list[str]:
        return self.settings["outputs"]  # type: ignore[no-any-return]

    @property
    def flags(self) -> flags.Flags:
        return self.settings.get("flags", {})  # type: ignore[no-any-return]

    @property
    def onnx(self) -> str:
        """A model's own ONNX file."""
        return next(name for name, role in self.named.items() if role == "onnx")

    @property
    def label(self) -> str:
        """What messages call it. A build in a profile's folder has a namesake one folder up."""
        folder = os.path.basename(self.folder)
        return f"{folder}/{self.name}" if folder in flags.PROFILES else self.name

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.root, name))

    def layout(self) -> Json:
        """What `from_record` needs besides the recipe. It decides no output, so it is not in the key."""
        outside = self.tinygrad and "path" not in self.settings.get("tinygrad", {})
        return {"root": os.path.relpath(self.root, self.folder)} | recipe.without_defaults(
            {
                "import_path": list(self.import_path),
                "tinygrad": outside and os.path.relpath(str(self.tinygrad), self.root),
                "spelling": recipe.is_model(self.settings) and self.spelling,
            }
        )


def is_inside(name: str) -> bool:
    return name != os.pardir and not name.startswith(os.pardir + os.sep)


def name_in_tree(root: str, path: str) -> str:
    """Links within the tree are resolved, so that a file has one name. One that leads out is not."""
    real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    for candidate in (os.path.realpath(path) if path.endswith(".py") else real, real):
        if is_inside(name := os.path.relpath(candidate, root)):
            return name
    return os.path.relpath(path, root)


def role_of(name: str) -> str:
    return {".onnx": "onnx", ".py": "script"}.get(os.path.splitext(name)[1], "source")


def tinygrad_settings(root: str, folder: str | None, scope: str | None = None) -> Json:
    name = folder and os.path.relpath(folder, root)
    return recipe.without_defaults({"path": name and is_inside(name) and name, "scope": scope})


def from_record(folder: str, record: Record) -> Declaration:
    folder = os.path.realpath(folder)
    if not record.ours:
        return _from_old_record(folder, record)
    layout = record.ours["layout"]
    root = os.path.normpath(os.path.join(folder, layout["root"]))
    settings = {part: value for part, value in record.recipe.items() if part != "inputs"}
    if "tinygrad" in settings:
        settings["tinygrad"] = {part: value for part, value in settings["tinygrad"].items() if part != "files"}
    tinygrad = settings.get("tinygrad", {}).get("path") or layout.get("tinygrad")
    return Declaration(
        record.name,
        root,
        folder,
        settings,
        {name: role for role in NAMED_ROLES for name in recipe.inputs(record.recipe, role)},
        layout.get("spelling", ""),
        tuple(layout.get("import_path", ())),
        tinygrad and os.path.normpath(os.path.join(root, tinygrad)),
        qualification=record.ours.get("qualification"),
    )


def find_root(folder: str) -> str | None:
    """The nearest folder, at or above this one, that has a tinygrad_repo."""
    while not os.path.isdir(os.path.join(folder, tinygrad_tree.CHECKOUT)):
        if folder == (folder := os.path.dirname(folder)):
            return None
    return folder


def standard_script(folder: str) -> str:
    return os.path.join(os.path.dirname(folder), old_signature.METADATA_SCRIPT)


def standard_model(
    folder: str, name: str, profile: str | None = "qcom", extra: str | None = None, host_scripts: bool = True
) -> Declaration:
    """A model as openpilot lays it out, with the host's own scripts where they are there."""
    root = find_root(folder) or folder
    checkout = os.path.join(root, tinygrad_tree.CHECKOUT)
    tinygrad = checkout if os.path.isdir(checkout) else None
    merged, spelling = flags.resolve(profile, extra)
    settings = {
        "outputs": recipe.model_outputs(name),
        "flags": merged,
        "compiler": recipe.COMPILER_VERSION,
        "metadata": recipe.EXTRACTOR_VERSION,
    }
    named = {name_in_tree(root, os.path.join(folder, f"{name}.onnx")): "onnx"}
    scripts = {"metadata": standard_script(folder), "compiler": os.path.join(checkout, COMPILE3)}
    for part, path in scripts.items():
        if host_scripts and os.path.isfile(path):
            settings[part] = script = name_in_tree(root, path)
            named[script] = "script"
    settings = recipe.without_defaults(settings) | {"tinygrad": tinygrad_settings(root, tinygrad)}
    return Declaration(name, root, folder, settings, named, spelling, (os.curdir,), tinygrad)


def _from_old_record(folder: str, record: Record) -> Declaration:
    declaration = standard_model(folder, record.name)
    if files.exists(declaration.path(declaration.onnx)) and not os.path.isfile(standard_script(folder)):
        # Not openpilot's layout, so nothing is known of the inputs.
        return declaration._replace(settings={"outputs": declaration.outputs}, named={})
    return declaration._replace(tinygrad=declaration.path(tinygrad_tree.CHECKOUT))
