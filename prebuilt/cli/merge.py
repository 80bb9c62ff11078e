"""Merge prebuilt_check.json by whole records. With no arguments, redo each one that git left in conflict.

With three files it is a git merge driver. prebuilt init --write sets that up, as do these:

git config merge.prebuilt.driver 'prebuilt merge %O %A %B'
echo 'prebuilt_check.json merge=prebuilt' >> .gitattributes
"""

import argparse
import os

from prebuilt.errors import PrebuiltError, UsageError
from prebuilt.records import check_file, listings
from prebuilt.storage import documents, durable, git
from prebuilt.storage.documents import Json

_ABSENT = object()
_STAGES = ("1", "2", "3")  # git's names for the base, ours and theirs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", nargs="?", help="the common ancestor (%%O)")
    parser.add_argument("ours", nargs="?", help="this branch's file, which receives the result (%%A)")
    parser.add_argument("theirs", nargs="?", help="the other branch's file (%%B)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.theirs:
        paths = (arguments.base, arguments.ours, arguments.theirs)
        conflicts = _merge([_parse(documents.read_bytes(path), path) for path in paths], arguments.ours)
    elif arguments.base:
        raise UsageError("merge takes three files, or none", "in a merge that has conflicts, run it with none")
    else:
        conflicts = []
        for path, sides in _unmerged().items():
            conflicts += _merge(sides, path)
            print(f"merged {path}; git add it when you are done")
    if conflicts:
        raise PrebuiltError(
            f"both branches changed {', '.join(conflicts)}, and this branch's record is kept",
            "finish the other files, run scons, then git add what it writes",
        )
    return 0


def _unmerged() -> dict[str, list[Json]]:
    """The three sides of each check file that is in conflict, anywhere in the repository."""
    listing = git.output(os.curdir, "ls-files", "--unmerged", "-z", f":(top,glob)**/{check_file.NAME}")
    found: dict[str, list[Json]] = {}
    for line in filter(None, os.fsdecode(listing).split("\0")):
        facts, _, path = line.partition("\t")
        _, blob, stage = facts.split()
        side = _parse(git.output(os.curdir, "cat-file", "blob", blob), f":{stage}:{path}")
        found.setdefault(path, [{}, {}, {}])[_STAGES.index(stage)] = side
    if not found:
        raise UsageError(
            f"git has no {check_file.NAME} in conflict",
            "if one was added with its markers, git checkout --merge it, or restore it from an earlier commit",
        )
    return found


def _parse(data: bytes, place: str) -> Json:
    return documents.parse(data, place) if data else {}  # git passes an empty base when both sides added the file


def _merge(sides: list[Json], destination: str) -> list[str]:
    """Returns the names of the records that both branches changed."""
    # A format 1 file stays in format 1 until a build rewrites it.
    shares_listings = any(listings.TABLE in side for side in sides)
    base, ours, theirs = map(listings.expanded, sides) if shares_listings else sides
    merged, conflicts = {}, []
    for name in sorted(base.keys() | ours.keys() | theirs.keys()):
        was, mine, other = (side.get(name, _ABSENT) for side in (base, ours, theirs))
        if was not in (mine, other) and _build(mine) != _build(other):
            conflicts.append(name)
        if (chosen := other if mine == was else mine) is not _ABSENT:
            merged[name] = chosen
    document = listings.compacted(merged) if shares_listings else merged
    durable.replace(destination, documents.render_readable(document, destination))
    return conflicts


def _build(entry: object) -> object:
    """What identifies the build in an entry, without the details of the machine that made it."""
    ours = entry.get("prebuilt") if isinstance(entry, dict) else None
    return (
        [ours.get(part) for part in ("seal", "receipts", "observed")]
        if isinstance(ours, dict) and "seal" in ours
        else entry
    )
