"""A store's layout: `blobs/SHA256` for each file, and `records/KEY.json`, written last.

A record and its signature are one object, so two racing uploads cannot leave a mixed pair.
"""

import os
import shutil
from pathlib import Path
from typing import NamedTuple, Protocol

from prebuilt import machine
from prebuilt.errors import PrebuiltError, UsageError
from prebuilt.records import recipe
from prebuilt.records import record as records
from prebuilt.records.recipe import Recipe
from prebuilt.records.record import Layout, Record
from prebuilt.storage import cache, digests, documents, files, signing, typed

FORMAT = 1


class Backend(Protocol):
    def get(self, name: str, destination: Path) -> bool: ...

    def put(self, name: str, source: Path) -> None: ...


class Miss(PrebuiltError):
    """The store may have the build, but it cannot be used."""


class GivenUp(Miss):
    """The store failed earlier in this run, and the user was told then."""


class Folder:
    def __init__(self, folder: files.StrPath) -> None:
        self.folder = Path(folder)

    def get(self, name: str, destination: Path) -> bool:
        if not (self.folder / name).is_file():
            return False
        shutil.copyfile(self.folder / name, destination)
        cache.mark_used(self.folder / name)
        return True

    def put(self, name: str, source: Path) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(self.folder / name, racing=True) as partial:
            shutil.copyfile(source, partial)


class _Entry(NamedTuple):
    format: int
    record: str  # as text, because these very bytes are signed
    signature: str | None = None


class Store(NamedTuple):
    """Where entries are kept, and how they are signed. Nothing in it is taken on trust."""

    backend: Backend
    name: str
    signers: str | None = None
    key: str | None = None

    def push(self, record: Record, outputs: Path, scratch: Path) -> None:
        body = documents.canonical(record._replace(signature=None, layout=Layout(os.curdir)).entry())
        signature = signing.sign(body, self.key, signing.STORE).decode() if self.key else None
        for name, digest in record.pinned_files.items():
            self.backend.put(f"blobs/{digest}", outputs / name)
        (scratch / "entry.json").write_bytes(documents.render(typed.to_json(_Entry(FORMAT, body.decode(), signature))))
        self.backend.put(_place(record.recipe), scratch / "entry.json")

    def look_up(self, name: str, wanted: Recipe, scratch: Path) -> Record | None:
        if self.signers and not os.path.isfile(self.signers):
            raise UsageError(
                f"PREBUILT_SIGNERS is {self.signers}, which does not exist", "name an allowed-signers file"
            )
        if not self.backend.get(_place(wanted), path := scratch / "entry.json"):
            return None
        try:
            record = self._read(name, path)
        except PrebuiltError as error:
            raise Miss(error.cause) from None  # the cure is for whoever owns the file
        if not isinstance(record, Record) or not _is_build_of(record, wanted):
            raise Miss("its entry is not a build of this recipe")
        if any(pin.file != f"{name}_{kind}.json" for kind, pin in record.receipts.items()):
            raise Miss("its entry names a receipt that is not this record's")
        if shortfall := machine.cpu_shortfall(record.built.cpu):
            raise Miss(shortfall)
        return record

    def _read(self, name: str, path: Path) -> records.AnyRecord:
        document = documents.parse(documents.read_bytes(path), "its entry")
        documents.check_format(document, FORMAT, "its entry")
        entry = typed.parse(_Entry, document, "its entry")
        body = entry.record.encode(errors="replace")
        if self.signers:
            if not entry.signature:
                raise PrebuiltError("its entry is not signed", "push it with PREBUILT_SIGN set")
            (signature := path.with_name("entry.sig")).write_text(entry.signature, errors="replace")
            signing.check(body, signature, self.signers, signing.STORE)
        return records.parse(name, documents.parse(body, "its record"), "its record")

    def fetch(self, name: str, wanted: Recipe, outputs: Path, scratch: Path) -> Record | None:
        """Fill `outputs` with a build of exactly this recipe. Whoever relies on its receipts checks them."""
        record = self.look_up(name, wanted, scratch)
        for file, digest in record.pinned_files.items() if record else ():
            if not self.backend.get(f"blobs/{digest}", outputs / file):
                raise Miss(f"its {file} is missing")
            if file in wanted["outputs"] and digests.of_bytes([outputs / file]) != digest:
                raise Miss(f"its {file} is damaged")
        return record


def local() -> Store:
    return Store(Folder(Path(cache.writable_folder(), "store")), "the local store")


def _place(made_from: Recipe) -> str:
    return f"records/{recipe.key(made_from)}.json"


def _is_build_of(record: Record, wanted: Recipe) -> bool:
    return record.recipe == wanted and record.is_sealed() and sorted(record.outputs) == sorted(wanted["outputs"])
