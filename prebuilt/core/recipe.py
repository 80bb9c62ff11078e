"""A recipe: everything that decides a build's outputs, as plain data. docs/formats.md lists its keys.

An option that is off is absent, so a new option never makes an old pickle stale. In the recipe of a
tree as it stands, the digest of an absent input is None.
"""

from collections.abc import Iterator
from typing import Any

from prebuilt.core import documents, flags
from prebuilt.core.digests import sha256
from prebuilt.core.documents import Digest, FileName, Json

Recipe = Json
# Raise one when its output changes. Upgrading the plugin must not otherwise make pickles stale.
COMPILER_VERSION = 1
EXTRACTOR_VERSION = 1
QUANTIZER_VERSION = 1

SHAPE = {
    "outputs": [FileName],
    "flags?": {str: str},
    "command?": str,
    "compiler?": (int, str),
    "metadata?": (int, str),
    "input_shapes?": {str: [int]},
    "work_groups?": str,
    "checksums?": str,
    "inputs?": {str: {str: Digest}},
    "generated?": [str],
    "ignore_imports?": [str],
    "tinygrad?": {"path?": str, "scope?": str, "files": {str: Digest}},
}


def key(recipe: Recipe) -> str:
    return sha256(documents.canonical(recipe))


def without_defaults(settings: Json) -> Json:
    return {name: value for name, value in settings.items() if value}


def is_model(recipe: Recipe) -> bool:
    return "compiler" in recipe


def model_outputs(name: str) -> list[str]:
    return [f"{name}_tinygrad.pkl", f"{name}_metadata.pkl"]


def target(recipe: Recipe) -> str:
    return flags.target(recipe.get("flags", {})) if "tinygrad" in recipe else ""


def inputs(recipe: Recipe, *roles: str) -> dict[str, Any]:
    """Digests by name, of the inputs with these roles, or of all."""
    by_role = recipe.get("inputs", {})
    return {name: digest for role in roles or by_role for name, digest in by_role.get(role, {}).items()}


def differences(recorded: Recipe, present: Recipe) -> list[str]:
    """Why the two have different keys. Every part is walked, so it is empty exactly when they are equal."""
    if recorded == present:
        return []
    found: list[str] = []
    for part in sorted(recorded.keys() | present.keys()):
        before, after = recorded.get(part), present.get(part)
        if before != after or (part in recorded) != (part in present):
            explained = list(_explain(part, recorded, present))
            found += explained or [f"{part} changed from {_show(before)} to {_show(after)}"]
    return found


def _explain(part: str, recorded: Recipe, present: Recipe) -> Iterator[str]:
    before, after = recorded.get(part, {}), present.get(part, {})
    if part == "flags":
        for name in sorted(before.keys() | after.keys()):
            if before.get(name) != after.get(name):
                yield f"the flag {name} changed from {before.get(name, 'unset')} to {after.get(name, 'unset')}"
    elif part == "inputs":
        yield from _file_changes(inputs(recorded), inputs(present))
    elif part == "tinygrad" and before and after:
        for setting, default in (("path", "the installed package"), ("scope", "package")):
            if before.get(setting) != after.get(setting):
                old, new = before.get(setting, default), after.get(setting, default)
                yield f"tinygrad's {setting} changed from {old} to {new}"
        yield from _file_changes(before["files"], after["files"])
    elif part == "tinygrad":
        yield f"it {'now depends' if after else 'no longer depends'} on tinygrad"


def _file_changes(before: dict[str, str], after: dict[str, str | None]) -> Iterator[str]:
    changes = [
        f"{name} {'is new' if name not in before else 'changed' if after.get(name) else 'is gone'}"
        for name in sorted(before.keys() | after.keys())
        if before.get(name, "") != after.get(name, "")
    ]
    yield from changes[:3]
    if len(changes) > 3:
        yield f"and {len(changes) - 3} more files"


def _show(value: object) -> str:
    return "unset" if value is None else repr(value)
