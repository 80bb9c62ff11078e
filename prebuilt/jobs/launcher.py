"""A folder for the front of a compile's PATH, through which its programs report what they are given.

Its `python3` is a virtual environment that adds our hooks, which PYTHONPATH alone cannot promise: a command may
set that variable, or run `python3 -I`. Any other program in it logs its arguments, then runs the real one.
"""

import json
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path

from prebuilt.install import events
from prebuilt.loading import toolchain

_HOOKS = Path(__file__).parent.parent / "worker" / "inject" / "site"
_REPORTER = f"""#!/bin/sh
printf '%s\\0' {events.Kind.RAN} "$PWD" "${{0##*/}}" "$@" '{events.END}' >> "${{0%/*}}/.log"
IFS= read -r prebuilt_program < "$0.path"
exec "$prebuilt_program" "$@"
"""


def add_python(folder: Path, variables: Mapping[str, str]) -> Path:
    """Make our `python3` in the folder. It restores `variables` in a process that was started without them."""
    base = getattr(sys, "_base_executable", sys.executable)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    packages.mkdir(parents=True)
    (folder / "bin").mkdir()
    for name in ("python", "python3", f"python{sysconfig.get_python_version()}"):
        (folder / "bin" / name).symlink_to(base)
    (folder / "pyvenv.cfg").write_text(f"home = {os.path.dirname(base)}\ninclude-system-site-packages = false\n")
    (packages / "prebuilt_launcher.py").symlink_to(_HOOKS / "prebuilt_launcher.py")
    (packages / "prebuilt_launcher.pth").write_text("import prebuilt_launcher\n")
    installed = [each for each in sys.path if each in (site.getusersitepackages(), *site.getsitepackages())]
    real = {"prefix": sys.prefix, "packages": installed, "hooks": str(_HOOKS), "variables": dict(variables)}
    (folder / "launcher.json").write_text(json.dumps(real))
    return folder / "bin" / "python3"


def add_reporters(folder: Path, names: Iterable[str], search_path: str, log: Path, cache: str) -> None:
    (folder / ".log").symlink_to(log)
    reporter = toolchain.script("reporter", _REPORTER, cache)
    for name in names:
        if os.sep not in name and not (folder / name).exists() and (real := shutil.which(name, path=search_path)):
            (folder / f"{name}.path").write_bytes(os.fsencode(real) + b"\n")
            (folder / name).symlink_to(reporter)
