"""The one decision: do these outputs come from these inputs? Pure, so every caller gets the same answer."""

from collections.abc import Mapping
from typing import NamedTuple

from prebuilt.core import digests, recipe
from prebuilt.core.check_file import Record
from prebuilt.core.documents import Json

FRESH, PACKAGED = "fresh", "packaged"
UNTIDY, UNQUALIFIED = "untidy", "unqualified"  # the bytes are good: mended without a compile
STALE, DAMAGED, UNRECORDED = "stale", "damaged", "unrecorded"
UNLOADABLE = "unloadable"  # only the load check finds this

CROSS_BUILT = "cross-built: it has not run on an Adreno GPU, and needs DEV=QCOM:IR3 and tinymesa on the device"
NO_TINYGRAD = "tinygrad was not checked; say what it will run on with --tinygrad DIR"


class Output(NamedTuple):
    """An output as it lies on disk."""

    digest: str | None = None
    parts: tuple[str, ...] = ()  # the files that have that digest
    fault: str = ""  # why it cannot be read
    in_lfs: bool = False
    clutter: tuple[str, ...] = ()  # why it is not stored as declared


class Facts(NamedTuple):
    """What was found in the tree."""

    recipe: recipe.Recipe
    outputs: dict[str, Output]
    input_faults: tuple[str, ...] = ()  # each makes it stale, and stops a compile
    pointers: tuple[str, ...] = ()  # inputs that are still in Git LFS
    vouched: tuple[str, ...] = ()  # absent generated inputs whose own record holds
    old_signatures: tuple[str, ...] = ()  # for a record of the forks' script: one per spelling of the flags
    cpu_shortfall: str = ""
    runs_here: bool = False  # whether the caller will use the outputs on this machine
    shipped: bool = False  # in a release archive, which holds no inputs at all
    tinygrad_unseen: bool = False
    qualification_faults: tuple[str, ...] = ()
    qualification_notes: tuple[str, ...] = ()
    receipts: Mapping[str, Json] = {}  # the summary of each that is intact


class Verdict(NamedTuple):
    state: str
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()  # absent inputs, as in a release

    @property
    def ok(self) -> bool:
        return self.state in (FRESH, PACKAGED)

    @property
    def has_good_bytes(self) -> bool:
        return self.ok or self.state in (UNTIDY, UNQUALIFIED)

    def summary(self) -> str:
        return f"{self.state}: {'; '.join(self.reasons).replace('; and ', ' and ')}" if self.reasons else self.state


def judge(record: Record | None, facts: Facts) -> Verdict:
    if record is None:
        return Verdict(UNRECORDED, ("prebuilt_check.json has no record of it",))
    if record.ours and not record.is_sealed():
        return Verdict(DAMAGED, ("its record was edited or badly merged: the key, recipe and outputs disagree",))
    unchecked = _dropped_by_release(facts)
    stale, notes = _recipe_faults(record, facts, unchecked) if record.ours else _old_rule(record, facts, unchecked)
    if facts.cpu_shortfall:
        (stale if facts.runs_here else notes).append(facts.cpu_shortfall)
    damage = [fault for name in facts.outputs if (fault := _output_fault(name, record, facts))]
    if stale or damage:
        return Verdict(STALE if stale else DAMAGED, (*stale, *damage))
    notes += [f"{name} is absent; the record of how it is made holds" for name in facts.vouched]
    notes += [*facts.qualification_notes, *[NO_TINYGRAD] * facts.tinygrad_unseen]
    unchecked = tuple(name for name in unchecked if name not in facts.vouched)
    if clutter := [reason for output in facts.outputs.values() for reason in output.clutter]:
        return Verdict(UNTIDY, tuple(clutter), tuple(notes), unchecked)
    if facts.qualification_faults:
        return Verdict(UNQUALIFIED, facts.qualification_faults, tuple(notes), unchecked)
    return Verdict(PACKAGED if unchecked else FRESH, (), tuple(notes), unchecked)


def _dropped_by_release(facts: Facts) -> tuple[str, ...]:
    """A tree without an ONNX file or a compile script is a release, and may lack other inputs too."""
    unvouched = set() if facts.shipped else set(facts.recipe.get("generated", ())) - set(facts.vouched)
    absent = [name for name, digest in recipe.inputs(facts.recipe).items() if not digest and name not in unvouched]
    samples = recipe.inputs(facts.recipe, "samples")  # too large to commit, as a rule
    is_release = facts.shipped or any(name in absent for name in recipe.inputs(facts.recipe, "onnx", "script"))
    return tuple(absent if is_release else [name for name in absent if name in facts.vouched or name in samples])


def _recipe_faults(record: Record, facts: Facts, unchecked: tuple[str, ...]) -> tuple[list[str], list[str]]:
    recorded = recipe.inputs(record.recipe)
    present = dict(facts.recipe)
    if unchecked:
        present["inputs"] = {
            role: {name: recorded.get(name) if name in unchecked else digest for name, digest in named.items()}
            for role, named in facts.recipe["inputs"].items()
        }
    stale = list(facts.input_faults) or recipe.differences(record.recipe, present)
    if set(record.outputs) != set(record.recipe["outputs"]):
        stale.append("its record does not pin the outputs of its recipe")
    notes = ["adopted, not built: only a load check vouches for it"] if record.built.get("adopted") else []
    if record.built.get("ran_on") == "cpu twins":
        notes.append(CROSS_BUILT)
    return stale, notes


def _old_rule(record: Record, facts: Facts, unchecked: tuple[str, ...]) -> tuple[list[str], list[str]]:
    if set(record.outputs) != set(facts.outputs):
        return [f"its record lists {sorted(record.outputs)}, not {sorted(facts.outputs)}"], []
    if (unchecked and not any(recipe.inputs(facts.recipe, "onnx").values())) or not facts.recipe.get("inputs"):
        return [], ["outputs only: an old record says nothing more that can be checked here"]
    if facts.input_faults:
        return list(facts.input_faults), []
    if facts.pointers:
        return [f"{facts.pointers[0]} is a Git LFS pointer, and an old signature needs its bytes"], []
    if record.signature not in facts.old_signatures:
        return ["its old signature differs: the flags, tinygrad_repo, the metadata script or the ONNX changed"], []
    if external := recipe.inputs(facts.recipe, "external"):
        return [f"an old signature does not cover {', '.join(external)} (prebuilt adopt records it as it is)"], []
    return [], ["an old record: prebuilt adopt upgrades it"]


def _output_fault(name: str, record: Record, facts: Facts) -> str:
    output = facts.outputs[name]
    if output.fault:
        return output.fault
    if output.in_lfs:
        return f"{name} is a Git LFS pointer; run git lfs pull"
    if output.digest is None:
        return f"{name} is missing"
    if output.digest == digests.EMPTY:
        return f"{name} is empty"
    if name in record.outputs and output.digest != record.outputs[name]:
        return f"{name} is not the recorded file: SHA-256 {output.digest[:12]}, expected {record.outputs[name][:12]}"
    return ""
