"""Finished builds by key: `blobs/SHA256` for each output, and `records/KEY.json`, written last."""

import os
from pathlib import Path
from typing import Protocol

from prebuilt.core import cache, check_file, digests, documents, files, machine, recipe
from prebuilt.core.check_file import Record
from prebuilt.core.errors import PrebuiltError


class Store(Protocol):
    def get(self, name: str, destination: Path) -> bool: ...
    def put(self, name: str, source: Path) -> None: ...


class Miss(PrebuiltError):
    """An entry is there, and cannot be used."""


class FolderStore:
    def __init__(self, folder: files.StrPath) -> None:
        self.folder = Path(folder)

    def get(self, name: str, destination: Path) -> bool:
        if not (self.folder / name).is_file():
            return False
        files.join([str(self.folder / name)], destination)
        cache.mark_used(self.folder / name)
        return True

    def put(self, name: str, source: Path) -> None:
        partial = self.folder / f"{name}.{os.urandom(6).hex()}"
        try:
            files.join([str(source)], partial)
            partial.replace(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)


def local() -> FolderStore:
    return FolderStore(Path(cache.writable_folder(), "store"))


def push(store: Store, record: Record, outputs: Path, scratch: Path) -> None:
    for name, digest in record.pinned_files.items():
        store.put(f"blobs/{digest}", outputs / name)
    entry = scratch / "entry.json"
    portable = record._replace(signature=None, ours=record.ours | {"layout": {"root": os.curdir}})
    entry.write_bytes(documents.render(portable.entry()))
    store.put(f"records/{record.ours['key']}.json", entry)


def fetch(store: Store, name: str, wanted: recipe.Recipe, outputs: Path, scratch: Path) -> Record | None:
    """Fill `outputs` with a build of exactly this recipe. Nothing in the store is taken on trust."""
    entry, place = scratch / "entry.json", f"records/{recipe.key(wanted)}.json"
    if not store.get(place, entry):
        return None
    try:
        record = check_file.parse_record(name, documents.parse(documents.read_bytes(entry), place), place)
    except PrebuiltError as error:
        raise Miss(str(error).partition(";")[0]) from None
    if record.recipe != wanted or not record.is_sealed() or sorted(record.outputs) != sorted(wanted["outputs"]):
        raise Miss(f"{place} is not a build of this recipe")
    if shortfall := machine.cpu_shortfall(record.built.get("cpu")):
        raise Miss(shortfall)
    for file, digest in record.outputs.items():
        if not store.get(f"blobs/{digest}", outputs / file):
            raise Miss(f"its {file} is missing")
        if digests.of_bytes([outputs / file]) != digest:
            raise Miss(f"its {file} is damaged")
    for pin in record.receipts.values():  # whoever asks for a qualification checks these
        if pin["file"] in record.outputs or pin["file"] != f"{name}_{pin['file'].rpartition('_')[2]}":
            raise Miss(f"{place} names a receipt that is not this record's")
        store.get(f"blobs/{pin['sha256']}", outputs / pin["file"])
    return record
