"""Gathers the facts about one declaration, and asks for the verdict."""

import os
from typing import NamedTuple

from prebuilt.core import files, flags, machine, recipe, verdict
from prebuilt.core.check_file import Record
from prebuilt.core.digests import Digests
from prebuilt.inputs import old_signature, tinygrad_tree
from prebuilt.inputs.declaration import Declaration, from_record, standard_script
from prebuilt.inputs.scan import scan
from prebuilt.inputs.snapshot import Snapshot


class Assessment(NamedTuple):
    declaration: Declaration
    record: Record | None
    facts: verdict.Facts
    verdict: verdict.Verdict
    package: str | None  # the tinygrad that was hashed


def assess(declaration: Declaration, snapshot: Snapshot, runs_here: bool = False) -> Assessment:
    record = snapshot.check_file(declaration.folder).get(declaration.name)
    return assess_record(declaration, record, snapshot, runs_here)


def assess_record(
    declaration: Declaration, record: Record | None, snapshot: Snapshot, runs_here: bool = False
) -> Assessment:
    found = scan(declaration, record.recipe if record else {}, snapshot)
    pinned = record.outputs if record else {}
    facts = verdict.Facts(
        found.recipe,
        {n: snapshot.output(declaration.folder, n, pinned.get(n), declaration.chunk) for n in declaration.outputs},
        found.faults,
        found.pointers,
        runs_here=runs_here,
        shipped=declaration.shipped,
        tinygrad_unseen="tinygrad" in found.recipe and not found.package and not found.faults,
    )
    if record and record.ours:
        facts = facts._replace(
            vouched=() if declaration.shipped else _vouched(declaration, found.recipe, record, snapshot),
            cpu_shortfall=machine.cpu_shortfall(record.built.get("cpu")),
        )
    elif record and not found.faults and not found.pointers:
        spellings = {declaration.spelling, flags.resolve(None, declaration.flags)[1]}
        signatures = (signature(declaration, snapshot.digests, spelling) for spelling in spellings)
        facts = facts._replace(old_signatures=tuple(filter(None, signatures)))
    if record and (record.receipts or declaration.qualification):
        from prebuilt.inputs.evidence import gather

        evidence = gather(declaration, record, declaration.folder, snapshot.digests)
        facts = facts._replace(
            qualification_faults=tuple(evidence.faults.values()),
            qualification_notes=tuple(evidence.notes()),
            receipts=evidence.summaries,
        )
    return Assessment(declaration, record, facts, verdict.judge(record, facts), found.package)


def signature(declaration: Declaration, digests: Digests, spelling: str | None = None) -> str | None:
    """The forks' signature, where the tree has all that it covers."""
    if not recipe.is_model(declaration.settings):
        return None
    checkout = declaration.path(tinygrad_tree.CHECKOUT)
    named = declaration.settings["metadata"]
    script = declaration.path(named) if isinstance(named, str) else standard_script(declaration.folder)
    onnx = declaration.path(declaration.onnx)
    if not (declaration.tinygrad == checkout and os.path.isfile(script) and files.exists(onnx)):
        return None
    return old_signature.compute(spelling or declaration.spelling, declaration.root, checkout, script, onnx, digests)


def _vouched(declaration: Declaration, present: recipe.Recipe, record: Record, snapshot: Snapshot) -> tuple[str, ...]:
    """Absent generated inputs whose own record made the recorded bytes, from inputs that still hold."""
    found = []
    for name in present.get("generated", ()):
        if recipe.inputs(present).get(name):
            continue
        folder, file = os.path.split(declaration.path(name))
        for maker in snapshot.check_file(folder).records():
            made_it = maker.ours and maker.outputs.get(file) == recipe.inputs(record.recipe).get(name)
            if made_it and not recipe.inputs(maker.recipe).keys() & snapshot.vouching:
                snapshot.vouching.add(name)  # records that claim to have made each other must not loop
                if _without_outputs(assess_record(from_record(folder, maker), maker, snapshot), {file}).verdict.ok:
                    found.append(name)
                snapshot.vouching.discard(name)
    return tuple(found)


def without_dropped_steps(assessments: list[Assessment]) -> list[Assessment]:
    """A release drops a generated ONNX file too. The record that made it is not damaged by that."""
    steps = {
        each.declaration.path(name) for each in assessments for name in each.facts.vouched if name.endswith(".onnx")
    }
    return [
        _without_outputs(each, {n for n in each.facts.outputs if os.path.join(each.declaration.folder, n) in steps})
        if steps
        else each
        for each in assessments
    ]


def _without_outputs(assessment: Assessment, dropped: set[str]) -> Assessment:
    """The verdict where absent outputs with these names were only a step on the way, and were dropped."""
    facts = assessment.facts
    gone = [name for name in dropped if facts.outputs.get(name) == verdict.Output()]
    facts = facts._replace(outputs={name: output for name, output in facts.outputs.items() if name not in gone})
    judged = verdict.judge(assessment.record, facts)
    if gone and judged.ok:
        judged = judged._replace(state=verdict.PACKAGED, unchecked=(*judged.unchecked, *gone))
    return assessment._replace(facts=facts, verdict=judged)
