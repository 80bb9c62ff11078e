"""From keywords, flags or a TOML file to a declaration. Imported on every scons run, so it stays light."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from prebuilt.core import agreement, recipe
from prebuilt.core.documents import Json
from prebuilt.core.errors import UsageError, unknown
from prebuilt.inputs.declaration import Declaration, name_in_tree

SUFFIXES = {"tflite": ".tflite", "qnn_context_binary": ".bin", "onnx": "_aihub.onnx"}
STEPS = ("quantize", "compile", "link", "inference")
BUDGETS = ("latency_ms", "memory_mb", "cpu_layers")
Locate = Callable[[Any], str]  # from a value that names a file to its absolute path


def _device(value: Any) -> Json:
    device = {"name": value} if isinstance(value, str) else value
    if not isinstance(device, Mapping) or not any(device.values()):
        raise UsageError("name a device, such as 'Samsung Galaxy S24', or {'os': '14', 'attributes': [...]}")
    for part in device.keys() - {"name", "os", "attributes"}:
        raise unknown("part of device", part, ("name", "os", "attributes"))
    attributes = device.get("attributes") or []
    listed = sorted(map(str, [attributes] if isinstance(attributes, str) else attributes))
    return recipe.without_defaults(
        {part: str(device.get(part) or "") for part in ("name", "os")} | {"attributes": listed}
    )


def _table(keyword: str, value: Any, keys: tuple[str, ...], kinds: tuple[type, ...]) -> Json:
    if not isinstance(value or {}, Mapping) or not all(type(item) in kinds for item in (value or {}).values()):
        raise UsageError(
            f"{keyword} must be a dict with a {kinds[0].__name__} for any of {', '.join(keys)}, not {value!r}"
        )
    for key in (value or {}).keys() - set(keys):
        raise unknown(f"key of {keyword}", key, keys)
    return dict(value or {})


def _specs(value: Any) -> Json:
    """Each is a shape, or a shape and a dtype."""
    try:
        pairs = {
            name: spec if isinstance(spec[0], list | tuple) else (spec, "") for name, spec in (value or {}).items()
        }
        if all(type(size) is int and size > 0 for shape, _ in pairs.values() for size in shape):
            return {name: [list(shape), str(dtype)] for name, (shape, dtype) in pairs.items()}
    except (AttributeError, TypeError, ValueError, LookupError):
        pass
    raise UsageError(f"input_specs must be like {{'image': ((1, 3, 240, 320), 'float32')}}, not {value!r}")


def _declare(
    name: str, outputs: list[str], kind: str, own: Json, values: Json, root: str, folder: str, locate: Locate
) -> Declaration:
    sets = {part: name_in_tree(root, locate(values[part])) for part in ("calibration", "samples") if values.get(part)}
    shared = {
        "thresholds": agreement.check_thresholds(values.get("thresholds") or {}),
        "input_name": values.get("input_name"),
    }
    settings = {"outputs": outputs, kind: recipe.without_defaults(own | shared) | sets}
    return Declaration(
        name, root, os.path.realpath(folder), settings, dict.fromkeys(sets.values(), "samples"), chunk=False
    )


def for_aihub(stem: str, values: Json, root: str, folder: str, locate: Locate) -> Declaration:
    runtime = values["runtime"]
    if runtime not in SUFFIXES:
        raise unknown("runtime", str(runtime), SUFFIXES)
    own = {
        "device": _device(values["device"]),
        "runtime": runtime,
        "input_specs": _specs(values.get("input_specs")),
        "options": _table("options", values.get("options"), STEPS, (str,)),
        "job_names": _table("job_names", values.get("job_names"), STEPS, (str,)),
        "budgets": _table("budgets", values.get("budgets"), BUDGETS, (float, int)),
        "model_id": values.get("model_id"),
    }
    name = f"{stem}_{runtime}"
    return _declare(name, [stem + SUFFIXES[runtime], f"{name}_outputs.npz"], "aihub", own, values, root, folder, locate)


def for_quantize(stem: str, values: Json, root: str, folder: str, locate: Locate) -> Declaration:
    if not values.get("calibration"):
        raise UsageError("INT8 needs calibration samples; name a set, or .npz files, with calibration")
    own = {"version": recipe.QUANTIZER_VERSION, "input_specs": _specs(values.get("input_specs"))}
    return _declare(f"{stem}_quantize", [f"{stem}_int8.onnx"], "quantize", own, values, root, folder, locate)
