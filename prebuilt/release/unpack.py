"""Installs a release into a tree, all or nothing.

The archive is extracted and checked in a hidden folder of the destination. Then a journal is written, and
only renames remain, which the next command finishes if this one dies.
"""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from prebuilt.errors import PrebuiltError
from prebuilt.protocol import SUMS, UNPACKING
from prebuilt.records import check_file
from prebuilt.records.record import Record
from prebuilt.release import archive, contents
from prebuilt.storage import digests, documents, durable, files, replaced, typed


class _Journal(NamedTuple):
    install: list[str]
    remove: list[str]


def unpack(
    source: str, destination: Path, signers: str | None, tinygrad: str | None, say: Callable[[str], None]
) -> contents.Release:
    existed = destination.exists()
    destination.mkdir(parents=True, exist_ok=True)
    destination = destination.resolve()
    with durable.locked(destination):
        _settle(destination)
        work = destination / UNPACKING
        try:
            (new := work / "new").mkdir(parents=True)
            members = archive.extract(source, new)
            release = contents.check(new, members, signers, tinygrad).require_ok(source)
            if not tinygrad and (own := _own_tinygrad(release, new, destination)):
                release = contents.check(new, members, signers, own).require_ok(source)
            journal = _plan(members, new, destination, say)
            durable.replace(work / "journal.json", documents.render(typed.to_json(journal)))
            durable.flush(destination)
        finally:
            _settle(destination)
            if not existed and not any(destination.iterdir()):
                destination.rmdir()
    return release


def _own_tinygrad(release: contents.Release, new: Path, destination: Path) -> str | None:
    """The tinygrad that the records name, if the destination has one: the release will run on it."""
    for found in release.assessments:
        record = found.record
        if (
            isinstance(record, Record)
            and "tinygrad" in record.recipe
            and (name := record.recipe["tinygrad"].get("path"))
        ):
            place = destination / os.path.relpath(found.declaration.folder, new) / record.layout.root
            if os.path.isdir(checkout := os.path.normpath(place / name)):
                return str(checkout)
    return None


def _plan(members: list[str], new: Path, destination: Path, say: Callable[[str], None]) -> _Journal:
    """Everything that could fail is done here, before the journal."""
    wholes = {files.whole_name(name) for name in (*members, contents.SIGNATURE)}
    present = {os.path.relpath(form, destination) for name in wholes for form in files.forms(destination / name)}
    for name in sorted(present | set(members)):
        path = destination / name
        nearest = next(parent for parent in path.parents if os.path.lexists(parent))
        if path.resolve() != path or path.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise PrebuiltError(
                f"{path} is behind a link, is a folder or cannot be written", "clear the way, and try again"
            )
    for name in sorted(present):
        digest = digests.of_bytes([destination / name])
        if name not in members or digest != digests.of_bytes([new / name]):
            saved = replaced.save_copy(destination / name, digest)
            if os.path.basename(name) == check_file.NAME:
                say(f"the old {name} is saved as {saved}, and the files that it records beside that")
    for path in (new, *new.rglob("*"), new.parent):
        durable.flush(path)
    for name in members:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
    return _Journal(sorted(members, key=lambda name: name == SUMS), sorted(present - set(members)))


def _settle(destination: Path) -> None:
    work = destination / UNPACKING
    if (work / "journal.json").exists():
        plan = typed.parse(_Journal, documents.read(work / "journal.json"), work / "journal.json")
        names = list(filter(archive.is_safe_name, plan.remove + plan.install))
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # done before a crash
                if name in plan.install:
                    os.replace(work / "new" / name, destination / name)
                else:
                    os.unlink(destination / name)
        for folder in {parent for name in names for parent in Path(name).parents}:
            durable.flush(destination / folder)
        os.unlink(work / "journal.json")
    if work.exists():
        shutil.rmtree(work)


def finish_interrupted(destination: str) -> None:
    if os.access(destination, os.W_OK):
        with durable.locked(destination):
            _settle(Path(destination))
