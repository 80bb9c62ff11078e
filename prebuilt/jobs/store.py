"""Finished builds by key: `blobs/SHA256` for each file, and `records/KEY.json`, written last.

A record and its signature are one object, so two racing uploads cannot leave a mixed pair.
"""

import os
from pathlib import Path
from typing import NamedTuple, Protocol

from prebuilt.core import cache, check_file, digests, documents, files, machine, recipe
from prebuilt.core.check_file import Record
from prebuilt.core.errors import PrebuiltError, UsageError

FORMAT = 1


class Store(Protocol):
    def get(self, name: str, destination: Path) -> bool: ...
    def put(self, name: str, source: Path) -> None: ...


class Miss(PrebuiltError):
    """The store may have the build, but it cannot be used. The message says why, unless that was said before."""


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


class Shelf(NamedTuple):
    """A store, and how its entries are signed. Nothing in it is taken on trust."""

    store: Store
    name: str
    signers: str | None = None
    key: str | None = None

    def push(self, record: Record, outputs: Path, scratch: Path) -> None:
        portable = record._replace(signature=None, ours=record.ours | {"layout": {"root": os.curdir}})
        body = documents.canonical(portable.entry())
        entry: documents.Json = {"format": FORMAT, "record": body.decode()}
        if self.key:
            from prebuilt.core import signing

            entry["signature"] = signing.sign(body, self.key, signing.STORE).decode()
        for name, digest in record.pinned_files.items():
            self.store.put(f"blobs/{digest}", outputs / name)
        (scratch / "entry.json").write_bytes(documents.render(entry))
        self.store.put(_place(record.recipe), scratch / "entry.json")

    def look_up(self, name: str, wanted: recipe.Recipe, scratch: Path) -> Record | None:
        place, path = _place(wanted), scratch / "entry.json"
        if self.signers and not os.path.isfile(self.signers):
            raise UsageError(f"PREBUILT_SIGNERS is {self.signers}, which does not exist; name an allowed-signers file")
        if not self.store.get(place, path):
            return None
        try:
            entry = documents.parse(documents.read_bytes(path), "its entry")
            documents.check_format(entry, FORMAT, "its entry")
            documents.check_shape(entry, {"record": str, "signature?": str}, "its entry")
            body = entry["record"].encode(errors="replace")
            if self.signers:
                _check_signature(body, entry.get("signature"), self.signers, scratch)
            record = check_file.parse_record(name, documents.parse(body, "its record"), "its record")
        except PrebuiltError as error:
            raise Miss(str(error).rpartition(";")[0]) from None
        if record.recipe != wanted or not record.is_sealed() or sorted(record.outputs) != sorted(wanted["outputs"]):
            raise Miss("its entry is not a build of this recipe")
        if any(pin["file"] != f"{name}_{kind}.json" for kind, pin in record.receipts.items()):
            raise Miss("its entry names a receipt that is not this record's")
        if shortfall := machine.cpu_shortfall(record.built.get("cpu")):
            raise Miss(shortfall)
        return record

    def fetch(self, name: str, wanted: recipe.Recipe, outputs: Path, scratch: Path) -> Record | None:
        """Fill `outputs` with a build of exactly this recipe. Whoever relies on its receipts checks them."""
        record = self.look_up(name, wanted, scratch)
        for file, digest in record.pinned_files.items() if record else ():
            if not self.store.get(f"blobs/{digest}", outputs / file):
                raise Miss(f"its {file} is missing")
            if file in wanted["outputs"] and digests.of_bytes([outputs / file]) != digest:
                raise Miss(f"its {file} is damaged")
        return record


def local() -> Shelf:
    return Shelf(FolderStore(Path(cache.writable_folder(), "store")), "the local store")


def _place(made_from: recipe.Recipe) -> str:
    return f"records/{recipe.key(made_from)}.json"


def _check_signature(body: bytes, signature: str | None, signers: str, scratch: Path) -> None:
    from prebuilt.core import signing

    if not signature:
        raise PrebuiltError("its entry is not signed; push it with PREBUILT_SIGN set")
    (scratch / "entry.sig").write_text(signature, errors="replace")
    signing.check(body, scratch / "entry.sig", signers, signing.STORE)
