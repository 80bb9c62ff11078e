"""prebuilt_check.json: one record per build, beside its outputs. docs/formats.md gives the layout.

`outputs` and `signature` mean what they mean to the forks' own script, so that both can share a tree.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from prebuilt.core import documents, files, recipe
from prebuilt.core.digests import sha256
from prebuilt.core.documents import Digest, FileName, Json
from prebuilt.core.errors import UsageError
from prebuilt.core.protocol import PROVENANCE

NAME = "prebuilt_check.json"
FORMAT = 1
_OURS = "prebuilt"
_PIN = {"file": FileName, "sha256": Digest}
_SHAPE = {
    "key": Digest,
    "seal": Digest,
    "recipe": recipe.SHAPE,
    "built": {
        "cpu?": {"architecture": str, "features": str},
        "target?": str,
        "input_types?": {str: str},
        "agreement?": {},
    },
    "layout": {"root": str, "import_path?": [str], "tinygrad?": str, "spelling?": str},
    "qualification?": {"samples": str, "thresholds?": {str: {str: documents.Number}}},
    "receipts?": {str: _PIN},
}


class Record(NamedTuple):
    name: str
    outputs: dict[str, str]
    signature: str | None
    ours: Json  # empty in a record of the forks' script

    @property
    def recipe(self) -> recipe.Recipe:
        return self.ours.get("recipe", {})  # type: ignore[no-any-return]

    @property
    def built(self) -> Json:
        return self.ours.get("built", {})  # type: ignore[no-any-return]

    @property
    def target(self) -> str:
        return (recipe.target(self.recipe) or self.built.get("target", "")) if self.ours else "QCOM"

    @property
    def receipts(self) -> dict[str, Json]:
        return self.ours.get("receipts", {})  # type: ignore[no-any-return]

    @property
    def pinned_files(self) -> dict[str, str]:
        return self.outputs | {pin["file"]: pin["sha256"] for pin in self.receipts.values()}

    def is_sealed(self) -> bool:
        """False where a hand edit or a merge has paired one build's recipe with another's outputs."""
        key = recipe.key(self.recipe)
        return (self.ours["key"], self.ours["seal"]) == (key, _seal(key, self.outputs))

    def entry(self) -> Json:
        return recipe.without_defaults({"outputs": self.outputs, "signature": self.signature, _OURS: self.ours})


def _seal(key: str, outputs: dict[str, str]) -> str:
    return sha256(documents.canonical([key, outputs]))


def new_record(name: str, made_from: recipe.Recipe, outputs: dict[str, str], built: Json, layout: Json) -> Record:
    key = recipe.key(made_from)
    ours = {"format": FORMAT, "key": key, "seal": _seal(key, outputs), "recipe": made_from}
    return Record(name, outputs, None, ours | {"built": built, "layout": layout})


def parse_record(name: str, entry: Json, place: object) -> Record:
    documents.check_shape(name, FileName, place, "a record's name")
    documents.check_shape(entry, {"outputs": {FileName: Digest}, "signature?": str, "prebuilt?": {}}, place, name)
    if _OURS in entry:
        documents.check_format(entry[_OURS], FORMAT, f"{place}: the record {name}")
        documents.check_shape(entry[_OURS], _SHAPE, place, f"{name}.{_OURS}")
    return Record(name, entry["outputs"], entry.get("signature"), entry.get(_OURS, {}))


class CheckFile:
    def __init__(self, path: files.StrPath) -> None:
        self.path = os.fspath(path)
        self.document = documents.read(path) if os.path.lexists(path) else {}
        self._records: dict[str, Record] = {}

    def names(self) -> list[str]:
        """Plain values beside the records, such as a comment, are someone else's."""
        folder = os.path.dirname(self.path)
        return [
            name
            for name, value in sorted(self.document.items())
            if not name.startswith(("_", "$")) or (isinstance(value, dict) and "outputs" in value)
            if not isinstance(value, str | int) or files.exists(os.path.join(folder, f"{name}_tinygrad.pkl"))
        ]

    def get(self, name: str) -> Record | None:
        if name in self.document and name not in self._records:
            self._records[name] = parse_record(name, self.document[name], self.path)
        return self._records.get(name)

    def records(self) -> list[Record]:
        return [record for name in self.names() if (record := self.get(name))]

    def with_record(self, record: Record) -> bytes:
        """The file with this record in it. Other records and unknown keys stay."""
        previous = self.document[record.name] if self.get(record.name) else {}
        entry = {k: v for k, v in previous.items() if k not in ("outputs", "signature", _OURS)} | record.entry()
        if record.ours:
            known = {name.rstrip("?") for name in _SHAPE}
            entry[_OURS] = {k: v for k, v in previous.get(_OURS, {}).items() if k not in known} | record.ours
        return documents.render(self.document | {record.name: entry})


def in_folder(folder: files.StrPath) -> CheckFile:
    return CheckFile(os.path.join(folder, NAME))


def find(path: str) -> list[str]:
    """The check files at or under a path. Hidden folders, links to folders and releases are not entered."""
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist; name a folder or a {NAME}")
    if not os.path.isdir(path):
        if not path.endswith(".json"):
            raise UsageError(f"{path} is not a check file; name a folder or a {NAME}")
        return [path]
    return sorted(os.path.normpath(os.path.join(folder, NAME)) for folder, names in walk(path) if NAME in names)


def walk(folder: str, is_top: bool = True) -> Iterator[tuple[str, list[str]]]:
    with os.scandir(folder) as scanned:
        entries = list(scanned)
    names = [entry.name for entry in entries]
    if is_top or PROVENANCE not in names:
        yield folder, names
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) and _may_hold_models(entry):
                yield from walk(entry.path, False)


def _may_hold_models(folder: os.DirEntry[str]) -> bool:
    foreign = ("__pycache__", "node_modules", "site-packages", "tinygrad_repo")
    return not folder.name.startswith(".") and folder.name not in foreign and os.access(folder, os.R_OK)
