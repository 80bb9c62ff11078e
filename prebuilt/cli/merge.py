"""A git merge driver for prebuilt_check.json, which joins whole records by name.

git config merge.prebuilt.driver 'prebuilt merge %O %A %B'
echo 'prebuilt_check.json merge=prebuilt' >> .gitattributes
"""

import argparse

from prebuilt.errors import PrebuiltError
from prebuilt.records import listings
from prebuilt.storage import documents, durable
from prebuilt.storage.documents import Json

_ABSENT = object()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", help="the common ancestor (%%O)")
    parser.add_argument("ours", help="this branch's file, which receives the result (%%A)")
    parser.add_argument("theirs", help="the other branch's file (%%B)")


def run(arguments: argparse.Namespace) -> int:
    sides = [_read(path) for path in (arguments.base, arguments.ours, arguments.theirs)]
    shares_listings = any(listings.TABLE in side for side in sides)  # format 1 stays so until a build writes
    base, ours, theirs = map(listings.expanded, sides) if shares_listings else sides
    merged, conflicts = {}, []
    for name in sorted(base.keys() | ours.keys() | theirs.keys()):
        was, mine, other = (side.get(name, _ABSENT) for side in (base, ours, theirs))
        if was not in (mine, other) and _build(mine) != _build(other):
            conflicts.append(name)
        if (chosen := other if mine == was else mine) is not _ABSENT:
            merged[name] = chosen
    durable.replace(
        arguments.ours,
        documents.readable(documents.render(listings.compacted(merged) if shares_listings else merged), arguments.ours),
    )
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
    return (
        [ours.get(part) for part in ("seal", "receipts", "observed")]
        if isinstance(ours, dict) and "seal" in ours
        else entry
    )
