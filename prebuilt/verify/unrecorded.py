"""Pickles whose records an unpack replaced. They are listed in a file, or they would look like the fork's own."""

import os
from collections.abc import Iterable

from prebuilt.records import check_file
from prebuilt.storage import documents, files, typed

LIST = ".prebuilt-unrecorded.json"
CURE = "unpack its archive again with --add, or delete it"


def render(names: Iterable[str]) -> bytes:
    return documents.render({"pickles": sorted(names)})


def remaining(folder: files.StrPath) -> list[str]:
    """The listed pickles that still exist, and still have no record."""
    if not os.path.isfile(path := os.path.join(folder, LIST)):
        return []
    names = typed.parse(list[str], documents.read(path).get("pickles"), path, "pickles")
    return [name for name in names if files.exists(each := os.path.join(folder, name)) and not _has_record(each)]


def _has_record(path: str) -> bool:
    folder, name = os.path.split(path)
    return any(name in record.outputs for record in check_file.in_folder(folder).records())
