"""Declarations where there is no SConscript to read: from a record, or from openpilot's layout."""

import os

from prebuilt import kinds
from prebuilt.inputs import old_signature
from prebuilt.inputs.declaration import Declaration, as_recorded, find_root, name_in_tree, tinygrad_settings
from prebuilt.kinds.model import ModelSpec
from prebuilt.protocol import is_release
from prebuilt.records import flags, recipe, tinygrad_tree
from prebuilt.records.recipe import Recipe, Role
from prebuilt.records.record import AnyRecord, LegacyRecord
from prebuilt.storage import files
from prebuilt.storage.digests import Digests

COMPILE3 = "examples/openpilot/compile3.py"


def from_record(folder: str, record: AnyRecord) -> Declaration:
    """What the SConscript that made the record would declare today, with this plugin's own tools."""
    if isinstance(record, LegacyRecord):
        return _from_legacy_record(os.path.realpath(folder), record)
    declaration = as_recorded(folder, record)
    is_lost = declaration.tinygrad and not os.path.isdir(declaration.tinygrad)
    if is_lost and not is_release(declaration.root) and (root := find_root(declaration.folder)):
        from prebuilt.verify.moved import followed

        declaration = as_recorded(folder, record := followed(record, declaration.folder, root))
    return declaration._replace(settings=declaration.settings | kinds.spec_of(record.recipe).upgraded().to_recipe())


def standard_script(folder: str) -> str:
    return os.path.join(os.path.dirname(folder), old_signature.METADATA_SCRIPT)


def standard_model(
    folder: str, name: str, profile: str | None = "qcom", extra: str | None = None, host_scripts: bool = True
) -> Declaration:
    """A model as openpilot lays it out, with the fork's own scripts where they are there."""
    root = find_root(folder) or folder
    checkout = os.path.join(root, tinygrad_tree.CHECKOUT)
    tinygrad = checkout if os.path.isdir(checkout) else None

    def script(path: str) -> str | None:
        return name_in_tree(root, path) if host_scripts and os.path.isfile(path) else None

    compiler, metadata_script = script(os.path.join(checkout, COMPILE3)), script(standard_script(folder))
    merged, spelling = flags.resolve(profile, extra)
    settings = ModelSpec.named(name, compiler, metadata_script).to_recipe()
    settings = recipe.without_options_off(settings | {"flags": merged})
    settings["tinygrad"] = tinygrad_settings(root, tinygrad)
    named = {name_in_tree(root, os.path.join(folder, f"{name}.onnx")): Role.ONNX}
    named |= dict.fromkeys(filter(None, (metadata_script, compiler)), Role.SCRIPT)
    return Declaration(name, root, folder, settings, named, spelling, (os.curdir,), tinygrad)


def _from_legacy_record(folder: str, record: LegacyRecord) -> Declaration:
    declaration = standard_model(folder, record.name)
    if files.exists(declaration.path(declaration.onnx)) and not os.path.isfile(standard_script(folder)):
        # Not openpilot's layout, so nothing is known of the inputs.
        return declaration._replace(settings=Recipe(outputs=declaration.outputs), named={})
    return declaration._replace(tinygrad=declaration.path(tinygrad_tree.CHECKOUT))


def signature(declaration: Declaration, digests: Digests, spelling: str | None = None) -> str | None:
    """The forks' signature, where the tree has all that it covers."""
    spec = kinds.spec_of(declaration.settings)
    if not isinstance(spec, ModelSpec):
        return None
    checkout = declaration.path(tinygrad_tree.CHECKOUT)
    script = (
        declaration.path(spec.extractor) if isinstance(spec.extractor, str) else standard_script(declaration.folder)
    )
    onnx = declaration.path(declaration.onnx)
    if not (declaration.tinygrad == checkout and os.path.isfile(script) and files.exists(onnx)):
        return None
    return old_signature.compute(spelling or declaration.spelling, declaration.root, checkout, script, onnx, digests)
