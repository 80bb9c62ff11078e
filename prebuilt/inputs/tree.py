"""Every record under some paths, assessed from the records alone."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prebuilt.core import check_file, files, recipe, verdict
from prebuilt.core.digests import Digests
from prebuilt.core.errors import PrebuiltError, UsageError, explain
from prebuilt.core.protocol import STAGE_PREFIX
from prebuilt.inputs.assess import Assessment, assess_record, without_dropped_steps
from prebuilt.inputs.declaration import Declaration, from_record
from prebuilt.inputs.snapshot import Snapshot

_WORTH_A_THREAD = 4 << 20


class Tree(NamedTuple):
    assessments: list[Assessment]
    unreadable: list[str]


def assess_tree(paths: Iterable[str], digests: Digests, tinygrad: str | None = None, settle: bool = True) -> Tree:
    """With `settle`, first finishes or undoes what a dead build left, where the tree can be written."""
    snapshot = Snapshot(digests)
    unreadable: list[str] = []
    found = {os.path.realpath(file): file for path in paths for file in _check_files(path, settle, unreadable)}
    declared: list[tuple[Declaration, check_file.Record]] = []
    for real, file in sorted(found.items()):
        folder = os.path.dirname(real)
        try:
            checks = check_file.CheckFile(file)
        except PrebuiltError as error:
            unreadable.append(str(error))
            continue
        for name in checks.names():
            try:
                record = checks.get(name)
            except UsageError as error:
                unreadable.append(str(error))
                continue
            assert record
            declaration = from_record(folder, record)
            declared.append((declaration._replace(tinygrad=tinygrad) if tinygrad else declaration, record))

    _hash_large_files(declared, digests)
    assessments = [_with_plugin_versions(assess_record(d, record, snapshot)) for d, record in declared]
    return Tree(without_dropped_steps(assessments), unreadable)


def assess_file(path: str, digests: Digests, tinygrad: str | None = None) -> Tree:
    """The records in or under a file's folder that have it as an output or an input."""
    folder, name = os.path.split(files.whole_name(os.path.abspath(path)))
    tree, wanted = assess_tree([folder], digests, tinygrad), os.path.join(os.path.realpath(folder), name)

    def names_it(found: Assessment) -> bool:
        declaration = found.declaration
        outputs = (os.path.join(declaration.folder, output) for output in declaration.outputs)
        return wanted in (*outputs, *map(declaration.path, declaration.named))

    return tree._replace(assessments=list(filter(names_it, tree.assessments)))


def _check_files(path: str, settle: bool, unreadable: list[str]) -> Iterator[str]:
    if not os.path.isdir(path):
        yield from check_file.find(path)
        return
    for folder, names in check_file.walk(path):
        if settle and any(name.startswith(STAGE_PREFIX) for name in names):
            from prebuilt.core import stage

            try:
                stage.sweep(folder)
            except (PrebuiltError, OSError) as error:
                unreadable.append(explain(error))
            names = os.listdir(folder)
        if check_file.NAME in names:
            yield os.path.normpath(os.path.join(folder, check_file.NAME))


def _with_plugin_versions(assessment: Assessment) -> Assessment:
    """Agree with scons, which would compile again after the built-in compiler's output has changed."""
    current = {"compiler": recipe.COMPILER_VERSION, "metadata": recipe.EXTRACTOR_VERSION}
    present = assessment.facts.recipe
    newer = {part: version for part, version in current.items() if type(present.get(part)) is int}
    if assessment.verdict.state != verdict.FRESH or newer.items() <= present.items():
        return assessment
    facts = assessment.facts._replace(recipe=present | newer)
    return assessment._replace(facts=facts, verdict=verdict.judge(assessment.record, facts))


def _hash_large_files(declared: list[tuple[Declaration, check_file.Record]], digests: Digests) -> None:
    """On every core, largest first. The assessments then find the digests known."""
    pending = []
    for declaration, record in declared:
        paths = [os.path.join(declaration.folder, name) for name in record.outputs]
        for path in paths + [declaration.path(name) for name in recipe.inputs(record.recipe, "onnx", "external")]:
            try:
                parts = files.parts(path)
                if (size := sum(map(os.path.getsize, parts))) > _WORTH_A_THREAD and not digests.knows(parts):
                    pending.append((size, parts))
            except (PrebuiltError, OSError):
                continue  # the assessment will say
    if len(pending) > 1:
        digests.prefetch([parts for _, parts in sorted(pending, reverse=True)])
