"""Checks a release, packed or unpacked: the signature, then the listed bytes, then the records."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from prebuilt.errors import PrebuiltError
from prebuilt.inputs.snapshot import Snapshot
from prebuilt.protocol import PROVENANCE, SUMS
from prebuilt.records import check_file
from prebuilt.release import archive
from prebuilt.storage import cache, checksums, digests, documents, files, signing
from prebuilt.verify import bumps
from prebuilt.verify.assess import Assessment, assess_record
from prebuilt.verify.declarations import as_shipped

SIGNATURE = SUMS + signing.SUFFIX


class Release(NamedTuple):
    listed: dict[str, str]
    signer: str
    assessments: list[Assessment]

    @property
    def signer_note(self) -> str:
        return f"signed by {self.signer}" if self.signer else "no signer was checked"

    def require_ok(self, place: object, cure: str = "") -> Release:
        if unfit := [each for each in self.assessments if not each.verdict.ok]:
            faults = (f"{each.declaration.label} is {bumps.in_brief(each).summary()}" for each in unfit)
            raise PrebuiltError("\n".join(f"{place}: {fault}" for fault in (*bumps.headlines(unfit), *faults)), cure)
        return self


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[Path, list[str] | None]]:
    """A folder with the release in it and, for an archive, the names of all its members."""
    if not archive.is_archive(path):
        yield Path(path), None
        return
    # Avoid /tmp, which on a device is small and held in memory.
    try:
        parent = os.path.join(cache.writable_folder(), "received")  # the cache evicts it if this process is killed
        os.makedirs(parent, exist_ok=True)
    except (PrebuiltError, OSError):
        parent = None
    with tempfile.TemporaryDirectory(prefix="release-", dir=parent) as folder:
        yield Path(folder), archive.extract(path, Path(folder))


def check(folder: Path, members: list[str] | None, signers: str | None, tinygrad: str | None) -> Release:
    """Raise if the signature or a listed file is wrong. A record's faults are returned in its verdict."""
    folder = folder.resolve()
    if not (folder / SUMS).is_file():
        raise PrebuiltError(f"{SUMS} is missing, so this is no release", "make one with prebuilt package")
    data, signer = documents.read_bytes(folder / SUMS), ""
    if signers or ((folder / SIGNATURE).exists() and signing.is_available()):
        signer = signing.check(data, folder / SIGNATURE, signers, signing.RELEASE)
    listed = checksums.parse(data, SUMS)
    known = digests.Digests()
    faults = [fault for name, digest in listed.items() if (fault := _file_fault(folder, name, digest, known))]
    found = [os.path.relpath(path, folder) for path in check_file.find(str(folder))]
    expected = {PROVENANCE, *found, *(members or ())} - {SUMS, SIGNATURE}
    faults += [f"{name} is not listed in {SUMS}" for name in sorted(expected - listed.keys())]
    if faults:
        raise PrebuiltError("\n".join([*faults, "get the release again"]))

    snapshot, assessments, used = Snapshot(known), [], {PROVENANCE, *found}
    for name in found:
        place = os.path.dirname(folder / name)
        for record in snapshot.check_file(place).records():
            declaration = as_shipped(place, record, str(folder))
            declaration = declaration._replace(tinygrad=tinygrad or declaration.tinygrad)
            assessments.append(assess_record(declaration, record, snapshot))
            used |= {os.path.normpath(os.path.join(os.path.dirname(name), file)) for file in record.pinned_files}
    if strays := sorted(name for name in listed if files.whole_name(name) not in used):
        raise PrebuiltError(f"{SUMS} lists {', '.join(strays)}, which no record accounts for", "get the release again")
    if not assessments:
        raise PrebuiltError("it holds no record", "get the release again")
    return Release(listed, signer, assessments)


def _file_fault(folder: Path, name: str, digest: str, known: digests.Digests) -> str:
    path = folder / name
    if not archive.is_safe_name(name) or any(part.startswith(".") for part in name.split("/")):
        return f"{SUMS} lists {name}, which is hidden or outside the release"
    if not path.is_file():
        return f"{name} is missing, though {SUMS} lists it"
    if path.resolve() != path:
        return f"{name} is redirected by a link"
    actual = known.of_parts([str(path)])
    return "" if actual == (digest, False) else f"{name} is not the file that {SUMS} lists"
