"""The next step for a build that is not up to date: one that works on this machine, in this tree."""

import os
import shlex
from collections.abc import Iterable

from prebuilt import kinds, machine
from prebuilt.records import flags
from prebuilt.records.built import Adopted
from prebuilt.records.record import Record
from prebuilt.records.verdict import State
from prebuilt.storage import files
from prebuilt.verify import obstacles
from prebuilt.verify.assess import Assessment


def for_all(assessments: Iterable[Assessment], scons: str = "") -> list[str]:
    """Each line once."""
    return list(dict.fromkeys(line for found in assessments for line in cure(found, scons).splitlines()))


def cure(found: Assessment, scons: str = "") -> str:
    """Empty where the verdict's reasons name it. `scons` is the command that is running, if one is."""
    declaration, judged = found.declaration, found.verdict
    if judged.ok or found.facts.input_faults or obstacles.outputs_in_lfs(found):
        return ""
    if declaration.in_archive or _has_no_source(found, is_declared=bool(scons)):
        made_for = {State.STALE: " for this tinygrad", State.UNLOADABLE: " for this tinygrad and Python"}
        again = "adopt" if _has_no_source(found, is_declared=False) else "unpack"
        return f"get a new copy of what was built elsewhere{made_for.get(judged.state, '')}, and {again} it"
    if not judged.has_good_bytes and (obstacle := obstacles.absent_inputs(found, but_generated=True)):
        return obstacle
    if not (scons := scons or _scons_for(declaration.root)):
        return "there is no SConstruct here; build again where these were made, and install the result"
    if judged.state is State.UNLOADABLE:  # its inputs are as recorded, so scons alone would reuse it
        scons += f" --prebuilt=force {shlex.quote(_target(found))}"
    gpu = "" if judged.state is State.UNTIDY else absent_gpu(found)
    steps = [obstacles.inputs_in_lfs(found)] if not judged.has_good_bytes else []
    steps.append(elsewhere(found, gpu, scons) if gpu else f"bring it up to date, and commit the result: {scons}")
    return "\n".join(filter(None, steps))


def absent_gpu(found: Assessment) -> str:
    gpu = flags.needed_gpu(found.declaration.flags) if "tinygrad" in found.facts.recipe else ""
    return "" if machine.has_gpu(gpu) else gpu


def elsewhere(found: Assessment, gpu: str, scons: str) -> str:
    """For a build whose GPU is not here."""
    if gpu != "QCOM":
        return f"build it on a machine with a {gpu} GPU: {scons} --prebuilt-on=ssh://USER@HOST"
    if not _may_be_emulated(found):
        return on_a_device(scons)
    return f"rebuild it here, if it has no new kernel: {scons} --prebuilt-on=emulator\nor {on_a_device(scons)}"


def on_a_device(scons: str) -> str:
    return f"build it on a device: {scons} --prebuilt-on=ssh://comma@DEVICE"


def _may_be_emulated(found: Assessment) -> bool:
    """Whether a device's pickle is here to take kernels from."""
    record, outputs = found.record, found.facts.outputs
    if not record or record.target != "QCOM" or flags.target(found.declaration.flags) != "QCOM":
        return False
    return all(output.digest == record.outputs[name] for name, output in outputs.items() if name in record.outputs)


def _has_no_source(found: Assessment, is_declared: bool) -> bool:
    """An SConscript may have the source of what was adopted without one."""
    was_pinned = isinstance(found.record, Record) and found.record.built.adopted is Adopted.NO_SOURCE
    return was_pinned and not is_declared and isinstance(kinds.spec_of(found.facts.recipe), kinds.Pinned)


def has_sconstruct(root: str) -> bool:
    return any(os.path.isfile(os.path.join(root, name)) for name in ("SConstruct", "Sconstruct", "sconstruct"))


def _scons_for(root: str) -> str:
    if not has_sconstruct(root):
        return ""
    place = os.path.relpath(root)
    return "scons" if place == os.curdir else f"scons -C {shlex.quote(place)}"


def _target(found: Assessment) -> str:
    """Its first output, as SCons knows it."""
    path = os.path.join(found.declaration.folder, found.declaration.outputs[0])
    return os.path.relpath(path if os.path.exists(path) else path + files.MANIFEST, found.declaration.root)
