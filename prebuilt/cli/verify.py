"""Check every prebuilt_check.json under the paths, from its records alone: no SCons, no compile.

A path is a folder, a check file, a pickle or its source, or a release, packed or unpacked.
"""

import argparse
import json
import os
import sys

from prebuilt.cli import options
from prebuilt.errors import PrebuiltError
from prebuilt.protocol import ARCHIVE_SUFFIXES, UNPACKING, is_release
from prebuilt.records import check_file, recipe, verdict
from prebuilt.records.record import Record
from prebuilt.storage import files
from prebuilt.storage.digests import Digests
from prebuilt.storage.documents import Json
from prebuilt.verify import bumps, cures
from prebuilt.verify.assess import Assessment
from prebuilt.verify.tree import Tree, assess_file, assess_tree

_SCOPE = "checked from the records alone; scons prebuilt-verify also checks the SConscript's declarations"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--load", action="store_true", help="also unpickle each output, in a child process")
    parser.add_argument("--no-cache", action="store_true", help="read every byte, trusting no remembered digest")
    options.add_tinygrad(parser)
    options.add_signers(parser)


def run(arguments: argparse.Namespace) -> int:
    releases = [path for path in arguments.paths if _is_release(path) or arguments.signers]
    known = Digests(None if arguments.no_cache else os.path.realpath(arguments.paths[0]))
    tree, unrecorded = _assess([path for path in arguments.paths if path not in releases], known, arguments.tinygrad)
    known.save()
    assessments, errors = _loaded(list(tree.assessments), arguments), list(tree.unreadable)
    is_unreadable = bool(tree.unreadable)
    errors += [f"no record names {path}; run scons to build, or name a folder" for path in unrecorded]
    for path in releases:
        try:
            assessments += _release(path, arguments)
        except PrebuiltError as error:
            errors += [f"{path}: {line.removeprefix(f'{path}: ')}" for line in str(error).splitlines()]
            is_unreadable |= error.exit_status == 2
    if not assessments and not errors:
        errors = [f"no record under {', '.join(arguments.paths)}; run scons to build, or name another folder"]
    status = 0 if not errors and all(each.verdict.ok for each in assessments) else 1
    if is_unreadable:
        status = 2
    if arguments.json:
        report = {
            "ok": not status,
            "records": list(map(_describe, assessments)),
            "errors": errors,
            "scope": _SCOPE,
        }
        print(json.dumps(report, indent=2))
        return status
    for line in bumps.headlines(assessments):
        print(f"prebuilt: {line}")
    for each in assessments:
        print(_lines(each))
    for line in cures.for_all(assessments):
        print(f"prebuilt: {line}")
    if tree.assessments:
        print(f"prebuilt: {_SCOPE}")
    sys.stdout.flush()
    for line in errors:
        print(f"prebuilt: {line}", file=sys.stderr)
    return status


def _assess(paths: list[str], known: Digests, tinygrad: str | None) -> tuple[Tree, list[str]]:
    """Also returns the files among the paths that no record names."""
    single = {
        path: assess_file(path, known, tinygrad) for path in paths if files.exists(path) and not path.endswith(".json")
    }
    trees = [assess_tree([path for path in paths if path not in single], known, tinygrad), *single.values()]
    found = {(each.declaration.folder, each.declaration.name): each for tree in trees for each in tree.assessments}
    unreadable = dict.fromkeys(error for tree in trees for error in tree.unreadable)
    return Tree(list(found.values()), list(unreadable)), [path for path in single if not single[path].assessments]


def _is_release(path: str) -> bool:
    if os.path.exists(os.path.join(path, UNPACKING)):
        from prebuilt.release.unpack import finish_interrupted

        finish_interrupted(path)
    return is_release(path) if os.path.isdir(path) else path.endswith(ARCHIVE_SUFFIXES)


def _loaded(assessments: list[Assessment], arguments: argparse.Namespace) -> list[Assessment]:
    if not arguments.load:
        return assessments
    from prebuilt.jobs.load_check import with_load_checks

    return with_load_checks(assessments)


def _release(path: str, arguments: argparse.Namespace) -> list[Assessment]:
    from prebuilt.release import contents

    with contents.opened(path) as (folder, members):
        release = contents.check(folder, members, arguments.signers, arguments.tinygrad)
        found = [each.noting(release.signer_note) for each in _loaded(release.assessments, arguments)]
        return [_shown_in(path, os.path.relpath(each.declaration.folder, folder.resolve()), each) for each in found]


def _shown_in(release: str, inside: str, found: Assessment) -> Assessment:
    """Named by its place in the archive, not by the folder that it was unpacked into."""
    declaration = found.declaration._replace(folder=os.path.join(release, inside))
    return Assessment(declaration, found.record, found.facts, found.package)


def _lines(found: Assessment) -> str:
    judged = bumps.in_brief(found)
    word = {verdict.State.FRESH: "OK", verdict.State.PACKAGED: "OK, packaged"}.get(judged.state, judged.state.upper())
    details = [
        *judged.reasons,
        *(f"absent, so not checked: {name}" for name in judged.unchecked),
        *judged.notes,
    ]
    label = os.path.relpath(os.path.join(found.declaration.folder, found.declaration.name))
    return "\n  ".join([f"{label}: {word}", *details])


def _describe(found: Assessment) -> Json:
    record = found.record
    assert record
    return {
        "name": record.name,
        "check_file": os.path.relpath(os.path.join(found.declaration.folder, check_file.NAME)),
        "key": recipe.key(record.recipe) if isinstance(record, Record) else None,
        "target": record.target,
        "ok": found.verdict.ok,
        **found.verdict._asdict(),
    }
