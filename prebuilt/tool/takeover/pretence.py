"""Makes a sandbox's process look like a comma device, in the ways by which SConscripts tell.

A real device reads its SConscript for itself. So a mistake here costs that device a compile, and no more.
"""

import builtins
import io
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from prebuilt import machine
from prebuilt.tool.takeover.sandbox import Sandbox

_MARKERS = (machine.DEVICE_MARKER, "/AGNOS", "/dev/kgsl-3d0")
_PROBE = "get_available_devices"
_DEVICES = ["QCOM", "CPU"]
_PROBED_TINYGRAD = f"class Device:\n  DEFAULT = 'QCOM'\n  {_PROBE} = lambda: iter({_DEVICES})\n"


def begin(sandbox: Sandbox, root: str, text: str, with_markers: bool) -> None:
    """`text` is the SConscript's."""
    vars(platform).update(system=lambda: "Linux", machine=lambda: "aarch64")
    _answer_probes(sandbox, text)
    if with_markers:
        _show_markers(root)
    _discard_changes(sandbox)


def _answer_probes(sandbox: Sandbox, text: str) -> None:
    if _PROBE in text and re.search(r"^\s*(from|import) tinygrad\b", text, re.MULTILINE):
        from tinygrad import Device

        setattr(Device, _PROBE, lambda: iter(_DEVICES))
    Path(sandbox.scratch, "tinygrad.py").write_text(_PROBED_TINYGRAD)

    class Popen(subprocess.Popen[Any]):
        def __init__(self, args: Any, *more: Any, **options: Any) -> None:
            if _PROBE in str(args) or "Device.DEFAULT" in str(args):
                first = {"PYTHONPATH": sandbox.scratch, "PYTHONSAFEPATH": "1"}
                options["env"] = {**(options.get("env") or os.environ), **first}
            super().__init__(args, *more, **options)

    vars(subprocess).update(Popen=Popen)


def _show_markers(root: str) -> None:
    real_stat = os.stat

    def stat(path: Any, **options: Any) -> os.stat_result:
        return real_stat(__file__ if str(path) in _MARKERS else path, **options)

    vars(os).update(stat=stat)
    # Modules of the tree may already have checked for a device.
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__") or ""
        is_installed = "site-packages" in path or name.partition(".")[0] in ("prebuilt", "tinygrad", "SCons")
        if path.startswith(root + os.sep) and path.endswith(".py") and not is_installed:
            del sys.modules[name]


def _discard_changes(sandbox: Sandbox) -> None:
    """Discard the writes and deletes that some SConscripts do as they are read, or the sandbox would stop them."""
    real_open, real_remove = open, os.remove

    def discarding_open(file: Any, mode: str = "r", *more: Any, **options: Any) -> Any:
        is_discarded = set(mode) & set("wa") and sandbox.is_outside(file) and not sandbox.is_sealed
        return real_open(os.devnull if is_discarded else file, mode, *more, **options)

    def remove(path: Any, **options: Any) -> None:
        if sandbox.is_sealed or not sandbox.is_outside(path):
            real_remove(path, **options)

    for module in (builtins, io):
        vars(module).update(open=discarding_open)
    vars(os).update(remove=remove, unlink=remove)
