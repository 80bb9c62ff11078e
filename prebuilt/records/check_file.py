"""prebuilt_check.json: one record for each build, beside its outputs."""

import os
from collections.abc import Iterator

from prebuilt.errors import UsageError
from prebuilt.protocol import PROVENANCE
from prebuilt.records import record as records
from prebuilt.records.record import OURS, AnyRecord, LegacyRecord, Record
from prebuilt.storage import documents, files

NAME = "prebuilt_check.json"


class CheckFile:
    def __init__(self, path: files.StrPath) -> None:
        self.path = os.fspath(path)
        self.document = documents.read(path) if os.path.lexists(path) else {}
        self._records: dict[str, AnyRecord] = {}

    def names(self) -> list[str]:
        """Plain values beside the records, such as a comment, are someone else's."""
        folder = os.path.dirname(self.path)
        return [
            name
            for name, value in sorted(self.document.items())
            if not name.startswith(("_", "$")) or (isinstance(value, dict) and "outputs" in value)
            if not isinstance(value, str | int) or files.exists(os.path.join(folder, f"{name}_tinygrad.pkl"))
        ]

    def get(self, name: str) -> AnyRecord | None:
        if name in self.document and name not in self._records:
            self._records[name] = records.parse(name, self.document[name], self.path)
        return self._records.get(name)

    def records(self) -> list[AnyRecord]:
        return [record for name in self.names() if (record := self.get(name))]

    def with_record(self, record: AnyRecord) -> bytes:
        """The file with this record in it. Other records and unknown keys stay."""
        previous = self.document[record.name] if self.get(record.name) else {}
        entry = {k: v for k, v in previous.items() if k not in (*LegacyRecord._fields[1:], OURS)} | record.entry()
        if OURS in entry:
            entry[OURS] = {k: v for k, v in previous.get(OURS, {}).items() if k not in Record._fields} | entry[OURS]
        return documents.render(self.document | {record.name: entry})


def in_folder(folder: files.StrPath) -> CheckFile:
    return CheckFile(os.path.join(folder, NAME))


def find(path: str) -> list[str]:
    """The check files at or under a path. Hidden folders, links to folders and releases are not entered."""
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist", f"name a folder or a {NAME}")
    if not os.path.isdir(path):
        if not path.endswith(".json"):
            raise UsageError(f"{path} is not a check file", f"name a folder or a {NAME}")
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
