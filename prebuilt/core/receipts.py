"""Receipts: the figures behind a qualification, in a file that the record pins.

A receipt holds no verdict. Whoever relies on it works the verdict out again.
"""

import re

from prebuilt.core import agreement, documents, pilot
from prebuilt.core.check_file import Record
from prebuilt.core.digests import sha256
from prebuilt.core.documents import Digest, FileName, Json, Number
from prebuilt.core.errors import PrebuiltError

FORMAT = 1
AGREEMENT, PILOT = "agreement", "pilot"
RULES = {AGREEMENT: agreement.RULE, PILOT: pilot.RULE}
_SHAPE = {
    "kind": str,
    "rule": int,
    "key": Digest,
    "outputs": {FileName: Digest},
    "samples": {"digest": Digest, "count": int, "synthetic": bool},
    "shapes": {str: [int]},
    "precision": str,
    "thresholds": {str: {str: Number}},
    "ran_on": str,
    "slices": agreement.FIGURES_SHAPE,
}


def new(kind: str, record: Record, measured: Json) -> Json:
    bound = {"key": record.ours["key"], "outputs": record.outputs}
    return {"format": FORMAT, "kind": kind, "rule": RULES[kind], **bound, **measured}


def render(receipt: Json) -> bytes:
    """Each list of figures on one line."""
    return re.sub(rb"\[\n[-+.,\senul0-9]*\]", lambda match: b"".join(match[0].split()), documents.render(receipt))


def digest(receipt: Json) -> str:
    """Of its content, so that an editor's or git's line ends do not matter."""
    return sha256(documents.canonical(receipt))


def pinned(record: Record, receipt: Json) -> Record:
    pin = {
        "file": f"{record.name}_{receipt['kind']}.json",
        "sha256": digest(receipt),
        "slices": sorted(receipt["slices"]),
        "precision": receipt["precision"],
    }
    return record._replace(ours=record.ours | {"receipts": record.receipts | {receipt["kind"]: pin}})


def without(record: Record, kind: str) -> Record:
    kept = {name: pin for name, pin in record.receipts.items() if name != kind}
    ours = {part: value for part, value in record.ours.items() if part != "receipts"}
    return record._replace(ours=ours | ({"receipts": kept} if kept else {}))


def summarise(path: str) -> Json:
    """The receipt without its figures, and with what follows from them."""
    receipt = documents.read(path)
    documents.check_format(receipt, FORMAT, path)
    documents.check_shape(receipt, _SHAPE | (pilot.SHAPE if receipt.get("kind") == PILOT else {}), path)
    summary = {part: receipt[part] for part in _SHAPE if part != "slices"}
    summary |= {"sha256": digest(receipt), "slices": sorted(receipt["slices"])}
    if RULES.get(receipt["kind"]) != receipt["rule"] or receipt["precision"] not in agreement.DEFAULTS:
        raise PrebuiltError(f"{path} follows a rule that this version does not know; upgrade scons-prebuilt")
    if receipt["kind"] == PILOT:
        outcome = pilot.judge(receipt)
        return summary | {"result": outcome.result, "faults": outcome.reasons, "rehearsal": pilot.is_rehearsal(receipt)}
    return summary | {"faults": agreement.faults(receipt)}


def binding_fault(kind: str, summary: Json, record: Record) -> str:
    """Why this is not the receipt that the record pins, for this very build."""
    pin = record.receipts[kind]
    if (summary["kind"], summary["key"], summary["outputs"]) != (kind, record.ours["key"], record.outputs):
        return f"{pin['file']} is the receipt of another build"
    if any(summary[part] != pin.get(part) for part in ("sha256", "slices", "precision")):
        return f"{pin['file']} is not the recorded receipt"
    return ""
