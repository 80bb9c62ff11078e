"""Records outputs that this plugin did not build."""

from prebuilt.core import check_file, machine, pickles, recipe, stage, verdict
from prebuilt.core.check_file import Record
from prebuilt.core.digests import Digests
from prebuilt.core.errors import PrebuiltError
from prebuilt.inputs import onnx
from prebuilt.inputs.assess import Assessment, assess, assess_record, signature
from prebuilt.inputs.declaration import Declaration
from prebuilt.inputs.snapshot import Snapshot
from prebuilt.jobs import load_check, obstacles
from prebuilt.jobs.console import Console


def adopt(declaration: Declaration, known: Digests, console: Console) -> None:
    """Upgrade an old record that verifies, or record files that were built by hand."""
    with stage.held(declaration.folder, declaration.name, console.pause) as staged:
        found = assess(declaration, Snapshot(known))
        if found.record and found.record.ours and found.verdict.has_good_bytes:
            console.say(f"{declaration.label} is already recorded")
            return
        try:
            record = _record_as_it_is(found, known)
        except PrebuiltError as error:
            raise PrebuiltError(f"{declaration.label} cannot be adopted: {error}") from None
        staged.install(record, console.say)
    console.say(f"{declaration.label} adopted ({record.built['adopted']}), after a load check")


def _record_as_it_is(found: Assessment, known: Digests) -> Record:
    declaration, previous, facts = found.declaration, found.record, found.facts
    if obstacle := obstacles.unknown_inputs(found) or obstacles.in_lfs(found, inputs=True):
        raise PrebuiltError(obstacle)
    outputs = {name: output.digest or "" for name, output in facts.outputs.items()}
    first = declaration.outputs[0]
    signed = bool(previous and previous.signature in facts.old_signatures and previous.outputs == outputs)
    if previous and not signed and previous.outputs.get(first) == outputs[first]:
        raise PrebuiltError(
            f"it is {found.verdict.summary()}\n{first} has not been rebuilt since; compile it with scons"
        )
    record = check_file.new_record(declaration.name, facts.recipe, outputs, {}, declaration.layout())
    if not (judged := verdict.judge(record, facts._replace(cpu_shortfall="", qualification_faults=()))).ok:
        raise PrebuiltError(f"it is {judged.summary()}")

    declared = recipe.target(facts.recipe)
    actual = pickles.target_of(list(facts.outputs[first].parts)) if first.endswith(".pkl") else ""
    if declared and actual and actual not in (declared, declared.partition(":")[0]):
        raise PrebuiltError(f"{first} is for {actual}, and the flags are for {declared}; name its true profile")
    types = {}
    if recipe.is_model(facts.recipe):
        types = {name: value.dtype for name, value in onnx.read(declaration.path(declaration.onnx)).inputs.items()}
    load_check.check(declaration, found.package, types)
    built = {
        "adopted": "old record" if signed else "built by hand",
        "checks": ["load"],
        "target": declared or actual,
        "cpu": actual == "CPU" and machine.cpu(),
        "input_types": types,
    }
    return record._replace(
        signature=signature(declaration, known), ours=record.ours | {"built": recipe.without_defaults(built)}
    )


def refresh(declaration: Declaration, known: Digests, console: Console) -> None:
    """Renew the forks' signature, which also covers tinygrad's docs and the spelling of the flags."""
    with stage.held(declaration.folder, declaration.name, console.pause) as staged:
        record = check_file.in_folder(declaration.folder).get(declaration.name)
        found = assess_record(declaration, record, Snapshot(known))
        if not record or not record.ours or found.verdict.state != verdict.FRESH or found.facts.pointers:
            state = "an old record" if record and not record.ours else found.verdict.summary()
            raise PrebuiltError(
                f"{declaration.label} is {state}; --refresh needs a fresh record of ours, and the ONNX file itself"
            )
        renewed = signature(declaration, known)
        if renewed in (None, record.signature):
            console.say(f"{declaration.label} has no old signature to renew")
            return
        staged.install(record._replace(signature=renewed), console.say)
    console.say(f"{declaration.label}: old signature renewed")
