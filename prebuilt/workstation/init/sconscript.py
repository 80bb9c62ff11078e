"""The text of a tree's model SConscript."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from prebuilt.errors import UsageError
from prebuilt.records import flags
from prebuilt.workstation.init import old_rules, own_files, rules
from prebuilt.workstation.init.host import Host
from prebuilt.workstation.init.rules import RuleText
from prebuilt.workstation.init.source import Source

DEVICE_FOLDER = "qcom"
_BY_HAND = "rename Command to PrebuiltCommand in your own rules, as docs/migrating.md shows"
_INPUT_DEVICES = "tg_input_devices.json"
_CAMERA, _HELPERS = "openpilot.common.transformations.camera", "openpilot.selfdrive.modeld.helpers"
_CONSTANTS = {
    "DM_INPUT_SIZE": "openpilot.common.transformations.model",
    "MEDMODEL_INPUT_SIZE": "openpilot.common.transformations.model",
    "ModelConstants": "openpilot.selfdrive.modeld.constants",
    "get_nv12_info": "openpilot.system.camerad.cameras.nv12_info",
}


class Proposal(NamedTuple):
    text: str
    committed: Path  # the folder of the device's builds
    gaps: list[str]  # what the text does not cover


class _Plan(NamedTuple):
    found: old_rules.FlagSets
    others: old_rules.OtherRules
    image: str  # the device's IMAGE, where the models have it and the warps do not
    stays: bool  # a fork's own check script looks for the device's pickles in models/, so there they stay
    rules: list[RuleText]
    refused: list[RuleText]
    usb_rules: list[RuleText]


def propose(host: Host, extra_flags: str | None) -> Proposal:
    plan = _plan(host)
    if not plan.rules:
        why = "".join(f" ({host.name(rule.covers[0])}: {rule.fault})" for rule in plan.refused)
        raise UsageError(f"{host.name(host.models)} has no model that init can write a rule for{why}", _BY_HAND)
    committed = host.models if plan.stays else host.models / DEVICE_FOLDER
    gaps = [*_uncovered(host, plan), *_unrecorded(host, committed)]
    return Proposal(_text(host, plan, flags.parse(extra_flags)), committed, gaps)


def _plan(host: Host) -> _Plan:
    found, stays = old_rules.flag_sets(host.sconscript), host.check_script.exists()
    image = "" if "IMAGE" in found.device else found.model_image
    offered = rules.for_every_machine(host, "f'{flags} {image}'" if image else "flags")
    usb = rules.for_usb_gpu(host) if found.usb and _usb_test(host) and not stays else []
    usable, usable_usb = ([rule for rule in each if not rule.fault] for each in (offered, usb))
    refused = [rule for rule in offered if rule.fault]
    return _Plan(found, old_rules.other_rules(host.sconscript), image, stays, usable, refused, usable_usb)


def _text(host: Host, plan: _Plan, extra_flags: flags.Flags) -> str:
    parts = [_function("build", "image, " if plan.image else "", plan.rules, _input_devices(host))]
    calls = _calls(plan.image, plan.stays)
    if plan.usb_rules:
        parts.append(_function("build_for_usb_gpu", "", plan.usb_rules, []))
        calls += _usb_calls(host, plan.found.usb)
    parts.append(calls)
    body = "\n\n\n".join([*_small_functions(host, "".join(parts)), *parts])
    device = (plan.found.device or flags.parse(flags.PROFILES["qcom"])) | extra_flags
    settings = _settings(host, plan.found, device, body)
    text = own_files.template("sconscript", imports=_imports(host, settings + body), settings=settings, body=body)
    if plan.others.text:
        text += f"\n{old_rules.OTHER_RULES}\nif env.get('MODELS_ONLY'):\n  Return()\n\n{plan.others.text}\n"
    return text


def _uncovered(host: Host, plan: _Plan) -> Iterator[str]:
    covered = {path for rule in plan.rules + plan.usb_rules for path in rule.covers}
    faults = {rule.covers[0]: f" ({rule.fault})" for rule in plan.refused}
    for path in sorted({*host.compile_inputs(), *faults} - covered):
        yield f"{host.name(path)}{faults.get(path, '')}"
    found = plan.found
    dropped = [*([found.pc, found.mac] if plan.stays else []), *([] if plan.usb_rules else [found.usb])]
    for spelled in (*found.unused, *map(flags.spell, filter(None, dropped))):
        yield f"the old SConscript's flags {spelled}"
    for line in plan.others.lost_lines:
        yield f"line {line} of the old SConscript, which builds more than models"
    if not found.device:
        yield "the device's flags, which init did not find: check DEVICE_FLAGS"


def _unrecorded(host: Host, committed: Path) -> Iterator[str]:
    if names := [name for name in host.committed_without_record() if not name.startswith(rules.BIG)]:
        move = "" if committed == host.models else f"move them to {DEVICE_FOLDER}/ first, and "
        adopt = f"run scons --prebuilt-adopt {host.name(committed)}/*.pkl*"
        yield f"committed pickles with no record ({', '.join(names)}): to keep them, {move}{adopt}"


def _function(name: str, parameters: str, members: list[RuleText], more: list[str]) -> str:
    lines = ["nodes = []", *(line for rule in members for line in rule.lines), *more, "return nodes"]
    return "\n  ".join([f"def {name}(folder, flags, {parameters}**options):", *lines])


def _input_devices(host: Host) -> list[str]:
    """Each build has its own copy, so that the one which is selected or released fits the pickles beside it."""
    if _INPUT_DEVICES not in host.daemon_text:
        return []
    driving, monitoring = (
        Source(host.modeld / f"{daemon}.py").literal("PROCESS_NAME")
        or host.name(host.modeld / daemon).replace("/", ".")
        for daemon in ("modeld", "dmonitoringmodeld")
    )
    text = own_files.template("input_devices", driving=repr(driving), monitoring=repr(monitoring), name=_INPUT_DEVICES)
    return text.splitlines()


def _usb_test(host: Host) -> str:
    """The tree's function that says whether a USB GPU is plugged in."""
    return min((name for name in host.module(_HELPERS).top_level_names() if name.endswith("_present")), default="")


def _calls(image: str, stays: bool) -> str:
    device, pc = (f", 'IMAGE={image}'", ", 'IMAGE=0'") if image else ("", "")
    if stays:
        return f"build('models', DEVICE_FLAGS{device})"
    return "\n".join(
        [
            f"device = build('models/{DEVICE_FOLDER}', DEVICE_FLAGS{device})  # committed",
            f"pc = build('models/cpu', PC_FLAGS{pc}, commit=False)  # each PC makes its own",
            "models.PrebuiltSelect('models', [device, pc])  # links, where the daemons look, to the one that runs here",
        ]
    )


def _usb_calls(host: Host, usb_flags: flags.Flags) -> str:
    lines, spelled = [f"\n\nif {_usb_test(host)}():"], repr(flags.spell(usb_flags))
    if "WARP_DEV" in usb_flags:
        lines.append("warp_device = 'QCOM' if os.path.exists('/dev/kgsl-3d0') else backend_of(PC_FLAGS)")
        spelled = f"f{flags.spell(usb_flags | {'WARP_DEV': '{warp_device}'})!r}"
    when = ", when=link_comes_up" if "link_up" in host.sconscript.imports() else ""
    lines.append(f"usb_flags = {spelled}")
    lines.append(
        f"models.PrebuiltSelect('models', [build_for_usb_gpu('models/usbgpu', usb_flags, commit=False{when})])"
    )
    return "\n  ".join(lines)


def _small_functions(host: Host, users: str) -> list[str]:
    """Those of the template that the text calls."""
    link_module = host.sconscript.imports().get("link_up")
    functions = own_files.template("functions", link_module=link_module).strip().split("\n\n\n")
    return [text for text in functions if _uses(users, text.removeprefix("def ").partition("(")[0])]


def _uses(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w./'-]){name}\b", text))


def _cameras(host: Host) -> list[str]:
    imports = host.sconscript.imports() | Source(host.modeld / "compile_warp.py").imports()
    return [name for name, module in imports.items() if module == _CAMERA] or ["_ar_ox_fisheye", "_os_fisheye"]


def _settings(host: Host, found: old_rules.FlagSets, device: flags.Flags, body: str) -> str:
    lines = [f"DEVICE_FLAGS = {flags.spell(device)!r}"]
    if _uses(body, "PC_FLAGS"):
        pc = flags.spell(found.pc) or flags.PROFILES["cpu"]
        mac = f"{flags.spell(found.mac)!r} if sys.platform == 'darwin' else " if found.mac else ""
        lines.append(f"PC_FLAGS = {mac}{pc!r}")
    if _uses(body, "CAMERAS"):
        lines.append(f"CAMERAS = [(camera.width, camera.height) for camera in [{', '.join(_cameras(host))}]]")
    return "\n".join(lines)


def _imports(host: Host, text: str) -> str:
    offered = _CONSTANTS | dict.fromkeys(_cameras(host), _CAMERA) | {_usb_test(host): _HELPERS}
    needed: dict[str, list[str]] = {}
    for name, module in offered.items():
        if name and _uses(text, name):
            if name not in host.module(module).top_level_names():
                raise UsageError(f"the rules need {name}, and {module} does not define it", _BY_HAND)
            needed.setdefault(module, []).append(name)
    standard = [f"import {name}\n" for name in ("json", "os", "re", "sys", "time") if _uses(text, rf"{name}\.\w+")]
    own = [f"from {module} import {', '.join(names)}\n" for module, names in sorted(needed.items())]
    return "".join(f"{''.join(group)}\n" for group in (standard, own) if group)
