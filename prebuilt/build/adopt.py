"""Records outputs that this plugin did not build."""

from prebuilt import kinds, machine
from prebuilt.build import obstacles
from prebuilt.children.console import Console
from prebuilt.errors import PrebuiltError
from prebuilt.kinds.model import ModelSpec
from prebuilt.records import check_file, recipe, stage, verdict
from prebuilt.records import record as records
from prebuilt.records.built import Adopted, Built
from prebuilt.records.record import LegacyRecord, Record
from prebuilt.scan import onnx
from prebuilt.scan.declaration import Declaration
from prebuilt.scan.snapshot import Snapshot
from prebuilt.storage import pickles
from prebuilt.storage.digests import Digests
from prebuilt.verify import load_check
from prebuilt.verify.assess import Assessment, assess, assess_record
from prebuilt.verify.declarations import signature


def adopt(declaration: Declaration, known: Digests, console: Console) -> None:
    """Upgrade an old record that verifies, or record files that were built by hand."""
    with stage.held(declaration.folder, declaration.name, console.pause) as staged:
        found = assess(declaration, Snapshot(known))
        if isinstance(found.record, Record) and found.verdict.has_good_bytes:
            console.say(f"{declaration.label} is already recorded")
            return
        try:
            record = _record_as_it_is(found, known)
        except PrebuiltError as error:
            raise PrebuiltError(f"{declaration.label} cannot be adopted: {error}") from None
        staged.install(record, console.say)
    console.say(f"{declaration.label} adopted ({record.built.adopted}), after a load check")


def _record_as_it_is(found: Assessment, known: Digests) -> Record:
    declaration, previous, facts = found.declaration, found.record, found.facts
    obstacles.require_whole_tree(found)
    outputs = {name: output.digest or "" for name, output in facts.outputs.items()}
    first = declaration.outputs[0]
    signed = bool(previous and previous.signature in facts.old_signatures and previous.outputs == outputs)
    if previous and not signed and previous.outputs.get(first) == outputs[first]:
        raise PrebuiltError(
            f"it is {found.verdict.summary()}\n{first} has not been rebuilt since; compile it with scons"
        )
    record = records.new(declaration.name, facts.recipe, outputs, Built(), declaration.layout())
    if not (judged := verdict.judge(record, facts._replace(cpu_shortfall="", qualification_faults=()))).ok:
        raise PrebuiltError(f"it is {judged.summary()}")

    declared = recipe.target(facts.recipe)
    actual = pickles.target_of(list(facts.outputs[first].parts)) if first.endswith(".pkl") else ""
    if declared and actual and actual not in (declared, declared.partition(":")[0]):
        raise PrebuiltError(f"{first} is for {actual}, and the flags are for {declared}", "name its true profile")
    types = {}
    if isinstance(kinds.spec_of(facts.recipe), ModelSpec):
        types = {name: value.dtype for name, value in onnx.read(declaration.path(declaration.onnx)).inputs.items()}
    load_check.check(declaration, found.package, types)
    built = Built(
        checks=("load",),
        target=declared or actual,
        cpu=machine.cpu() if actual == "CPU" else None,
        input_types=types,
        adopted=Adopted.OLD_RECORD if signed else Adopted.BY_HAND,
    )
    return record._replace(signature=signature(declaration, known), built=built)


def refresh(declaration: Declaration, known: Digests, console: Console) -> None:
    """Renew the forks' signature, which also covers tinygrad's docs and the spelling of the flags."""
    with stage.held(declaration.folder, declaration.name, console.pause) as staged:
        record = check_file.in_folder(declaration.folder).get(declaration.name)
        found = assess_record(declaration, record, Snapshot(known))
        if not isinstance(record, Record) or found.verdict.state is not verdict.State.FRESH or found.facts.pointers:
            state = "an old record" if isinstance(record, LegacyRecord) else found.verdict.summary()
            raise PrebuiltError(
                f"{declaration.label} is {state}", "--refresh needs a fresh record of ours, and the ONNX file itself"
            )
        renewed = signature(declaration, known)
        if renewed in (None, record.signature):
            console.say(f"{declaration.label} has no old signature to renew")
            return
        staged.install(record._replace(signature=renewed), console.say)
    console.say(f"{declaration.label}: old signature renewed")
