"""The rules that a tree needs, as lines of an SConscript. Each is found by the tree's scripts, not by its version.

The lines go in a function that has `folder`, `flags` and `options`. Sizes and rates are imported from the tree,
never written out, so that a change to one of them makes the pickles stale.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from prebuilt.verify.declarations import standard_script
from prebuilt.workstation.init import old_rules
from prebuilt.workstation.init.host import Host
from prebuilt.workstation.init.source import Source

BIG = "big_"  # starts the name of what is for a USB GPU
_DRIVING = "driving"
_COMPILE3 = "compile3.py"
_EACH_CAMERA = "for width, height in CAMERAS:"
_FUSED_OPTIONS = {
    "--model-size": "{size(*MEDMODEL_INPUT_SIZE)}",
    "--camera-resolutions": '{" ".join(size(*camera) for camera in CAMERAS)}',
    "--frame-skip": "{ModelConstants.MODEL_RUN_FREQ // ModelConstants.MODEL_CONTEXT_FREQ}",
    "--output": "$TARGET",
}


class RuleText(NamedTuple):
    lines: list[str]
    covers: list[Path]  # its script, then its ONNX files
    fault: str = ""  # why the script cannot be called so


def for_every_machine(host: Host, model_flags: str) -> list[RuleText]:
    """`model_flags` is the expression for the flags of a model that is compiled alone."""
    rules = [*_fused_driving(host, ""), *_models(host, model_flags), *_driving_warps(host, "")]
    return [*rules, *_monitoring_warps(host), *_warps_with_fixed_paths(host)]


def for_usb_gpu(host: Host) -> list[RuleText]:
    return [*_fused_driving(host, BIG), *_driving_warps(host, BIG)]


def _node(host: Host, path: Path) -> str:
    return repr(str(path.relative_to(host.modeld)) if path.is_relative_to(host.modeld) else f"#{host.name(path)}")


def _string(text: str) -> str:
    return f"f'{text}'" if re.search(r"(?<!\$)\{", text) else repr(text)


def _call(builder: str, *rows: str) -> list[str]:
    return [f"nodes += models.{builder}(", *(f"  {row}" for row in rows[:-1]), f"  {rows[-1]}, **options)"]


def _command(host: Host, pickle: str, sources: list[Path], options: Mapping[str, str], chunk: bool = False) -> RuleText:
    """The first source is a script that takes these options."""
    script, nodes = Source(sources[0]), ", ".join(_node(host, path) for path in sources)
    words = [_string(f" {name} {value}") for name, value in options.items()]
    keywords = ["flags=flags", *(["chunk=True"] if chunk else []), *_reads_of_no_effect(host, script)]
    target = _string(f"{{folder}}/{pickle}")
    lines = _call(
        "PrebuiltCommand",
        f"{target}, [{nodes}],",
        "'python3 $SOURCE'",
        *words[:-1],
        f"{words[-1]},",
        ", ".join(keywords),
    )
    accepted = script.options()
    lacking = [name for name, is_required in accepted.items() if is_required and name not in options]
    strange = [name for name in options if name not in accepted]
    faults = [*(f"it needs {name}" for name in lacking), *(f"it does not take {name}" for name in strange)]
    return RuleText(lines, sources, ", ".join(faults))


def _reads_of_no_effect(host: Host, script: Source) -> list[str]:
    """To learn where /dev/shm is, the fused script imports the hardware layer, and with it the modem and cereal."""
    imports = script.imports()
    if any(module.endswith(".compile_modeld") for module in imports.values()):
        imports |= Source(host.modeld / "compile_modeld.py").imports()
    hardware = {name: module for name, module in imports.items() if "hardware" in module.split(".")}
    return [f"ignore_imports=[{hardware['Paths'].rpartition('.')[0]!r}]"] if hardware.keys() == {"Paths"} else []


def _for_each_camera(rule: RuleText) -> RuleText:
    return rule._replace(lines=[_EACH_CAMERA, *(f"  {line}" for line in rule.lines)])


def _fused_driving(host: Host, prefix: str) -> Iterator[RuleText]:
    """From 0.11.1: one pickle holds the driving model and a warp for each camera."""
    if not host.runs(script := host.modeld / "compile_modeld.py"):
        return
    sources, options = [script], {}
    for option in Source(script).options():
        part = option.removeprefix("--").removesuffix("onnx").strip("-").replace("-", "_") or "supercombo"
        if option.endswith("-onnx") and (name := f"{prefix}{_DRIVING}_{part}") in host.onnx_names():
            options[option] = f"${{SOURCES[{len(sources)}]}}"
            sources.append(host.models / f"{name}.onnx")
        elif option in _FUSED_OPTIONS:
            options[option] = _FUSED_OPTIONS[option]
    pickle = f"{prefix}{_DRIVING}_tinygrad.pkl"
    yield _command(host, pickle, sources, options | {"--output": "$TARGET"}, host.is_chunked(pickle))


def _models(host: Host, flags: str) -> Iterator[RuleText]:
    small = [name for name in host.onnx_names() if not name.startswith(BIG)]
    named = [name for name in small if name in host.sconscript.text]
    for name in sorted({*host.built_names(), *named}) or small:
        if name.startswith(_DRIVING) and host.runs(host.modeld / "compile_modeld.py"):
            continue
        if host.runs(script := host.examples / "compile_onnx.py") and not host.runs(host.examples / _COMPILE3):
            yield _out_of_band_model(host, script, name)
        else:
            yield _model(host, name, flags)


def _model(host: Host, name: str, flags: str) -> RuleText:
    onnx = host.models / f"{name}.onnx"
    scripts = {"compiler": host.examples / _COMPILE3}
    if f"{name}_metadata.pkl" in host.daemon_text or f"{name}_tinygrad.pkl" not in host.daemon_text:
        scripts["metadata_script"] = Path(standard_script(str(host.models)))  # it fails on a model with no slices
    named = [f"{keyword}={_node(host, path)}," for keyword, path in scripts.items() if path.is_file()]
    chunk = ", chunk=True" if host.is_chunked(f"{name}_tinygrad.pkl") else ""
    return RuleText(
        _call("PrebuiltModel", f"{_node(host, onnx)},", *named, f"out_dir=folder, flags={flags}{chunk}"), [onnx]
    )


def _out_of_band_model(host: Host, script: Path, name: str) -> RuleText:
    """From late 2026: tinygrad's own script, whose pickle holds the metadata too."""
    onnx, pickle = host.models / f"{name}.onnx", f"{name.removesuffix('_supercombo')}_tinygrad.pkl"
    options = old_rules.options_after(host.sconscript, script.name) or "--out-of-band"
    lines = _call(
        "PrebuiltCommand",
        f"{_string(f'{{folder}}/{pickle}')}, [{_node(host, onnx)}],",
        f"{f'python3 {host.name(script)} ${{SOURCE.abspath}} $TARGET {options}'!r},",
        "flags=flags, chunk=True" if host.is_chunked(pickle) else "flags=flags",
    )
    return RuleText(lines, [script, onnx])


def _tinygrad_warp(host: Host) -> Path | None:
    script = host.examples / "compile_warp.py"
    return script if host.runs(script) and not (host.modeld / script.name).exists() else None


def _driving_warps(host: Host, prefix: str) -> Iterator[RuleText]:
    if (script := _tinygrad_warp(host)) and not host.runs(host.modeld / "compile_modeld.py"):
        options = {"--frame": "{nv12_frame(width, height, padded=False)}", "--warp-to": "{size(*MEDMODEL_INPUT_SIZE)}"}
        options |= {"--layout": "yuv420", "--frames": "2", "--output": "$TARGET"}
        pickle = f"{prefix}driving_warp_{{width}}x{{height}}_tinygrad.pkl"
        yield _for_each_camera(_command(host, pickle, [script], options))


def _monitoring_warps(host: Host) -> Iterator[RuleText]:
    script: Path | None = host.modeld / "compile_dm_warp.py"
    if script and host.runs(script):
        options = {"--camera-resolution": "{width}x{height}"}
    else:
        script, options = _tinygrad_warp(host), {"--frame": "{nv12_frame(width, height, padded=True)}"}
        options |= {"--layout": "luma", "--border-fill": "16", "--transform-device": "NPY"}
    if script:
        options |= {"--warp-to": "{size(*DM_INPUT_SIZE)}", "--output": "$TARGET"}
        yield _for_each_camera(_command(host, "dm_warp_{width}x{height}_tinygrad.pkl", [script], options))


def _warps_with_fixed_paths(host: Host) -> Iterator[RuleText]:
    """0.11.0: one script makes every warp."""
    if not host.runs(script := host.modeld / "compile_warp.py"):
        return
    lines = _call(
        "PrebuiltCommand",
        "[f'{folder}/{warp}_{size(*camera)}_tinygrad.pkl' for camera in CAMERAS for warp in ('warp', 'dm_warp')],",
        f"{_node(host, script)},",
        "'python3 -c \"import pathlib, sys; from openpilot.selfdrive.modeld import compile_warp as script;'",
        "' script.MODELS_DIR = pathlib.Path(sys.argv[1]).parent; script.run_and_save_pickle()\" $TARGET',",
        "name='warps', flags=flags",
    )
    lacking = sorted({"MODELS_DIR", "run_and_save_pickle"} - Source(script).top_level_names())
    comment = "# This script takes no output path, so its folder is set from outside."
    yield RuleText([comment, *lines], [script], f"it has no {' or '.join(lacking)}" if lacking else "")
