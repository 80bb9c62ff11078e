"""Finds the SConscripts that may compile models by their text, so that a new or moved one is found too."""

import os
import re

from prebuilt.records import check_file

_OF_MODELS = re.compile(r"tinygrad|\.pkl\b|\.onnx\b")
_OURS = re.compile(r"\.Prebuilt[A-Z]\w*\(")


def text_of(path: str | os.PathLike[str]) -> str:
    """A file's text. Empty if it is absent: SCons reports that itself."""
    if not os.path.isfile(path):
        return ""
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read()


def calls_our_builders(text: str) -> bool:
    return bool(_OURS.search(text))


def is_to_take_over(text: str) -> bool:
    return "Command" in text and bool(_OF_MODELS.search(text)) and not calls_our_builders(text)


def model_sconscripts(root: str) -> list[str]:
    """Those to take over, and those that call our builders themselves."""
    paths = (os.path.join(folder, "SConscript") for folder, names in check_file.walk(root) if "SConscript" in names)
    return sorted(path for path in paths if is_to_take_over(text := text_of(path)) or calls_our_builders(text))


def device_arch(root: str) -> str:
    """What the tree's SConstruct exports as `arch` on a device."""
    return "comma_arm64" if "comma_arm64" in text_of(os.path.join(root, "SConstruct")) else "larch64"
