"""From a path on the command line to the one model that it means."""

import contextlib
import os
from collections.abc import Iterator

from prebuilt import kinds
from prebuilt.errors import PrebuiltError, UsageError
from prebuilt.kinds.model import ModelSpec
from prebuilt.protocol import is_release
from prebuilt.records.record import AnyRecord
from prebuilt.release import archive, contents
from prebuilt.storage.digests import Digests
from prebuilt.verify.assess import Assessment
from prebuilt.verify.tree import assess_tree


def one_model(path: str) -> Assessment:
    return _only(_in_tree(path, None), path)


@contextlib.contextmanager
def baseline_of(path: str, candidate: AnyRecord, tinygrad: str | None) -> Iterator[tuple[Assessment, AnyRecord]]:
    """The released build of the same model for the same target, verified on its own tinygrad."""
    with contents.opened(path) as (folder, members):
        is_shipped = archive.is_archive(path) or is_release(folder)
        found = contents.check(folder, members, None, tinygrad).assessments if is_shipped else _in_tree(path, tinygrad)
        same_target = [each for each in found if each.record and each.record.target == candidate.target]
        same_name = [each for each in same_target if each.declaration.name == candidate.name]
        chosen = _only(same_name or same_target, path, f" for {candidate.target}")
        if not chosen.verdict.ok or not chosen.record:
            raise PrebuiltError(f"the baseline {path} is {chosen.verdict.summary()}", "name one that verifies")
        if not chosen.package:
            raise UsageError(f"the baseline {path} holds no tinygrad", "name its own with --baseline-tinygrad DIR")
        yield chosen, chosen.record


def _in_tree(path: str, tinygrad: str | None) -> list[Assessment]:
    folder, file = (path, "") if os.path.isdir(path) else os.path.split(os.path.abspath(path))
    tree = assess_tree([folder], Digests(), tinygrad)
    if tree.unreadable:
        raise UsageError(tree.unreadable[0])
    wanted = os.path.realpath(folder), file.partition("_tinygrad.pkl")[0].partition(".onnx")[0]
    return [each for each in tree.assessments if not file or (each.declaration.folder, each.declaration.name) == wanted]


def _only(assessments: list[Assessment], path: str, qualifier: str = "") -> Assessment:
    found = [each for each in assessments if isinstance(kinds.spec_of(each.declaration.settings), ModelSpec)]
    if not found:
        raise UsageError(f"{path} holds no recorded model{qualifier}", "build it first, or name another path")
    if len(found) > 1:
        pickles = (
            os.path.relpath(os.path.join(each.declaration.folder, each.declaration.outputs[0])) for each in found
        )
        raise UsageError(f"{path} holds several models{qualifier}", f"name one of {', '.join(pickles)}")
    return found[0]
