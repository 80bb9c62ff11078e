"""A record's receipts, against the qualification that is asked for."""

import os
from typing import NamedTuple

from prebuilt.core import receipts, sample_manifest
from prebuilt.core.check_file import Record
from prebuilt.core.digests import Digests
from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError
from prebuilt.inputs.declaration import Declaration


class Evidence(NamedTuple):
    faults: dict[str, str]  # by kind of receipt
    summaries: dict[str, Json]  # of the receipts that are intact

    def notes(self) -> list[str]:
        notes = []
        if summary := self.summaries.get(receipts.AGREEMENT):
            kind = "synthetic" if summary["samples"]["synthetic"] else "real"
            place = "CPU twins" if summary["ran_on"] == "cpu twins" else "its target"
            notes.append(f"agrees with the reference on {summary['samples']['count']} {kind} samples, run on {place}")
        if summary := self.summaries.get(receipts.PILOT):
            notes.append(f"pilot: {summary['result']}")
        return notes


def samples_path(declaration: Declaration, demand: Json) -> str | None:
    return declaration.path(demand["samples"]) if demand["samples"] else None


def gather(declaration: Declaration, record: Record, folder: str, known: Digests) -> Evidence:
    """What the SConscript asks for; failing that, what the record was last qualified for."""
    demand = declaration.qualification or record.ours.get("qualification")
    faults, summaries = {}, {}
    for kind, pin in record.receipts.items():
        path = os.path.join(folder, pin["file"])
        try:
            if not os.path.isfile(path):
                raise PrebuiltError(f"{pin['file']} is missing")
            summary = known.remember(f"receipt {receipts.RULES}", [path], lambda paths: receipts.summarise(paths[0]))
            if fault := receipts.binding_fault(kind, summary, record):
                raise PrebuiltError(fault)
            summaries[kind] = summary
        except PrebuiltError as error:
            faults[kind] = str(error)
    if demand and receipts.AGREEMENT not in faults:
        try:
            fault = _unmet(declaration, demand, summaries.get(receipts.AGREEMENT), known)
        except PrebuiltError as error:
            fault = str(error)
        if fault or (fault := "its samples moved" * (demand != record.ours.get("qualification"))):
            faults[receipts.AGREEMENT] = fault
            summaries.pop(receipts.AGREEMENT, None)
    return Evidence(faults, summaries)


def _unmet(declaration: Declaration, demand: Json, summary: Json | None, known: Digests) -> str:
    if summary is None:
        return "it has no receipt of agreement"
    if summary["thresholds"] != demand.get("thresholds", {}):
        return "the thresholds changed"
    # Samples that are not here, as in a release, do not undo what was measured on them.
    if sample_manifest.identity(samples_path(declaration, demand), known) not in (None, summary["samples"]["digest"]):
        return f"the samples changed ({demand['samples'] or 'now synthetic'})"
    return f"its receipt does not pass: {summary['faults'][0]}" if summary["faults"] else ""
