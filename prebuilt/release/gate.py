"""What may be released."""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from prebuilt.core import flags, pilot, receipts, recipe
from prebuilt.core.digests import Digests
from prebuilt.core.errors import PrebuiltError
from prebuilt.inputs.assess import Assessment
from prebuilt.inputs.tree import assess_tree
from prebuilt.jobs.load_check import with_load_check


class Demands(NamedTuple):
    production: bool = False
    flags: dict[str, str] | None = None  # that every tinygrad build must have
    sources: bool = True  # whether every input must be there


def assess_for_release(
    path: str, demands: Demands, scons_arguments: Sequence[str], settle: bool = True
) -> list[Assessment]:
    """Every record under a path, reading every byte, or an error that lists all the faults."""
    tree = assess_tree([path], Digests(), settle=settle)
    found = [*tree.unreadable, *faults(tree.assessments, demands)]
    if not tree.assessments and not found:
        found.append(f"there is no record under {path}")
    for root in sorted({each.declaration.root for each in tree.assessments} | {os.path.realpath(path)}):
        found += _declaration_faults(root, scons_arguments)
    refuse(found)
    return tree.assessments


def refuse(found: list[str]) -> None:
    if found:
        raise PrebuiltError(
            "\n".join(["this cannot be released:", *(f"  {fault}" for fault in found), "mend these, and try again"])
        )


def faults(assessments: Iterable[Assessment], demands: Demands) -> list[str]:
    return [
        f"{os.path.relpath(os.path.join(each.declaration.folder, each.declaration.name))}: {fault}"
        for each in assessments
        for fault in _faults(each, demands)
    ]


def _faults(found: Assessment, demands: Demands) -> Iterator[str]:
    record, present = found.record, found.facts.recipe
    if not found.verdict.ok or not record:
        yield found.verdict.summary()
        return
    if not record.ours:
        yield "an old record cannot pin tinygrad in a release; run prebuilt adopt"
    if demands.sources and (absent := [*found.verdict.unchecked, *found.facts.vouched]):
        yield f"{', '.join(absent)} is missing; package from a source tree"
    if demands.flags and "tinygrad" in present:
        actual = found.declaration.flags
        if lacking := {name: value for name, value in demands.flags.items() if actual.get(name) != value}:
            yield f"it was not built with {flags.spell(lacking)}"
    agreed, piloted = (found.facts.receipts.get(kind) for kind in (receipts.AGREEMENT, receipts.PILOT))
    is_held = demands.production and recipe.is_model(present)
    if is_held and (not agreed or agreed["samples"]["synthetic"] or agreed["ran_on"] != "target"):
        yield (
            "production needs agreement on real samples on the target hardware; "
            "run prebuilt qualify --samples there, without a pilot's --against or --budget-ms"
        )
    if demands.production and record.built.get("agreement", {}).get("synthetic"):
        yield "production needs agreement on real samples; name them with samples="
    if piloted and (piloted["result"] == pilot.FAIL or (is_held and piloted["result"] != pilot.PASS)):
        yield f"its pilot's result is {piloted['result']}: {piloted['faults'][0]}"
    elif is_held and not piloted:
        yield "production needs a passing pilot; run prebuilt qualify --against BASELINE, or with --budget-ms"
    if not (loaded := with_load_check(found).verdict).ok:
        yield loaded.reasons[0]


def _declaration_faults(root: str, arguments: Sequence[str]) -> list[str]:
    if not any(os.path.isfile(os.path.join(root, name)) for name in ("SConstruct", "Sconstruct", "sconstruct")):
        return []
    command = [sys.executable, "-m", "SCons", "-Q", *arguments, "prebuilt-verify"]
    result = subprocess.run(
        command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    lines = [line.rpartition("prebuilt: ")[2] for line in result.stderr.splitlines() if line.strip()]
    return [f"scons prebuilt-verify: {line}" for line in lines[-40:] or ["it failed"]] if result.returncode else []
