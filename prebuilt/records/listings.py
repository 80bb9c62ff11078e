"""Format 2 of the check file: each distinct listing of tinygrad's files is stored once, and records name it.

Keys are still taken over the recipe with its listing in place, so they are the same in either format.
"""

from prebuilt.records.record import FORMAT, OURS
from prebuilt.storage import documents
from prebuilt.storage.documents import Json

TABLE = "_tinygrad"  # the underscore tells earlier readers that it is no record
_TO_TINYGRAD = (OURS, "recipe", "tinygrad")


def _part(value: object, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def files_of(entry: object) -> object:
    """An entry's listing, or the name of one. None unless the entry is our record, in a format that we know."""
    return _part(entry, *_TO_TINYGRAD, "files") if _part(entry, OURS, "format") in (1, FORMAT) else None


def with_files(entry: Json, files: object) -> Json:
    made_from = entry[OURS]["recipe"]
    made_from = made_from | {"tinygrad": made_from["tinygrad"] | {"files": files}}
    return entry | {OURS: entry[OURS] | {"format": FORMAT, "recipe": made_from}}


def table_of(document: Json) -> Json:
    table = document.get(TABLE)
    return {name.lower(): listing for name, listing in table.items()} if isinstance(table, dict) else {}


def expanded(document: Json) -> Json:
    """The document with each record's listing filled in.

    A listing lost in a merge becomes empty, which breaks the seal.
    """
    table = table_of(document)

    def whole(entry: Json) -> Json:
        files = files_of(entry)
        if isinstance(files, str):
            return with_files(entry, table.get(files.lower(), {}))
        return entry if files is None else with_files(entry, files)

    return {name: whole(entry) for name, entry in document.items() if name != TABLE}


def compacted(document: Json) -> Json:
    table: Json = {}
    names: dict[int, str] = {}  # keyed by id(), since most records share one listing object

    def short(entry: Json) -> Json:
        if not isinstance(files := files_of(entry), dict):
            return entry
        if id(files) not in names:
            names[id(files)] = documents.digest(files)
            table[names[id(files)]] = files
        return with_files(entry, names[id(files)])

    entries = {name: short(entry) for name, entry in expanded(document).items()}
    return entries | {TABLE: table} if table else entries
