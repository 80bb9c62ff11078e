"""A git merge driver for prebuilt_check.json, which joins whole records by name.

git config merge.prebuilt.driver 'prebuilt merge %O %A %B'
echo 'prebuilt_check.json merge=prebuilt' >> .gitattributes
"""

import argparse

from prebuilt.errors import PrebuiltError
from prebuilt.storage import documents, durable
from prebuilt.storage.documents import Json

_ABSENT = object()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", help="the common ancestor (%%O)")
    parser.add_argument("ours", help="this branch's file, which receives the result (%%A)")
    parser.add_argument("theirs", help="the other branch's file (%%B)")


def run(arguments: argparse.Namespace) -> int:
    base, ours, theirs = map(_read, (arguments.base, arguments.ours, arguments.theirs))
    merged, conflicts = {}, []
    for name in sorted(base.keys() | ours.keys() | theirs.keys()):
        was, mine, other = (side.get(name, _ABSENT) for side in (base, ours, theirs))
        if was not in (mine, other) and _build(mine) != _build(other):
            conflicts.append(name)
        if (chosen := other if mine == was else mine) is not _ABSENT:
            merged[name] = chosen
    durable.replace(arguments.ours, documents.render(merged))
    if conflicts:
        raise PrebuiltError(
            f"both branches changed {', '.join(conflicts)}, and this branch's record is kept",
            "finish the other files, run scons, then git add what it writes",
        )
    return 0


def _read(path: str) -> Json:
    data = documents.read_bytes(path)
    return documents.parse(data, path) if data else {}  # git passes an empty base when both sides added the file


def _build(entry: object) -> object:
    """Records with one seal are of the same build, whatever machine wrote them."""
    ours = entry.get("prebuilt") if isinstance(entry, dict) else None
    return (ours.get("seal"), ours.get("receipts")) if isinstance(ours, dict) and "seal" in ours else entry
