"""Runs scons to compare the SConscripts with the records, even where the SConstruct needs tools that are absent."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence

from prebuilt.console import Console
from prebuilt.verify.cures import has_sconstruct

_ALIAS, _MODELS_ALONE = "prebuilt-verify", "site_scons/SConstruct.models"
_ERROR = re.compile(r"^(?:scons: \*\*\* |(?=[\w.]*(?:Error|Exception)\b))(.*?):?$", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+)')


def declaration_faults(root: str, arguments: Sequence[str]) -> list[str]:
    if not has_sconstruct(root):
        return []
    faults, unread = _ask(root, arguments)
    is_chosen = any(word.startswith(("-f", "--file", "--makefile", "--sconstruct")) for word in arguments)
    if unread and not is_chosen and os.path.isfile(os.path.join(root, _MODELS_ALONE)):
        Console().warn(f"the SConstruct cannot be read here ({unread}), so the rules are read with {_MODELS_ALONE}")
        faults, unread = _ask(root, [f"--file={_MODELS_ALONE}", *arguments])
        is_chosen = True
    if not unread:
        return faults
    alone = f", or have prebuilt init write {_MODELS_ALONE}, which reads the model rules with no native toolchain"
    return [f"scons cannot read the rules: {unread}; mend that{'' if is_chosen else alone}"]


def _ask(root: str, arguments: Sequence[str]) -> tuple[list[str], str]:
    """Run `scons prebuilt-verify`. Returns the faults that it found, or else why it could not read the rules."""
    command = [sys.executable, "-m", "SCons", "-Q", *arguments, _ALIAS]
    variables = os.environ | ({"PYTHONDONTWRITEBYTECODE": "1"} if sys.dont_write_bytecode else {})
    result = subprocess.run(
        command, cwd=root, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if not result.returncode:
        return [], ""
    _, looked, found = result.stderr.partition(f"*** [{_ALIAS}] ")
    if looked:
        return [f"scons {_ALIAS}: {line.removeprefix('prebuilt: ')}" for line in found.strip().splitlines()], ""
    return [], _in_one_line(result.stderr.strip() or result.stdout.strip() or "it failed", root)


def _in_one_line(output: str, root: str) -> str:
    """The error, and the last line of the tree's own files that led to it."""
    errors = _ERROR.findall(output) or output.splitlines()
    frames = ((os.path.relpath(os.path.join(root, file), root), line) for file, line in _FRAME.findall(output))
    places = [f"{file}, line {line}: " for file, line in frames if os.path.basename(file).upper().startswith("SCONS")]
    return "".join([*places[-1:], errors[-1]])
