"""Called by site_scons/SConstruct.models to read the model rules without the SConstruct and its native toolchain."""

import os
import platform
import re

import SCons.Script

from prebuilt import machine
from prebuilt.tool.run import ALL, Run
from prebuilt.tool.scons import Argument
from prebuilt.tool.takeover import finding, hook


def read_model_rules() -> None:
    root = SCons.Script.Dir("#").abspath
    # An SConscript may ask tinygrad, in another process, which devices there are.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    variables = {"PATH": os.environ["PATH"], "PYTHONPATH": root}
    env = SCons.Script.Environment(ENV=variables, toolpath=["#site_scons/site_tools"], LIBS=[], MODELS_ONLY=True)
    arch = "Darwin" if platform.system() == "Darwin" else platform.machine()
    known = {"env": env, "arch": finding.device_arch(root) if machine.is_device() else arch}
    hook.install()
    Run.of(env)
    for path in finding.model_sconscripts(root):
        imported = re.findall(r"\w+", " ".join(re.findall(r"\bImport\((.*?)\)", finding.text_of(path), re.DOTALL)))
        # Dummies for the other imports. Only native rules use them, and those are never built here.
        stand_ins: dict[str, Argument] = {name: env.Clone() if name.startswith("env") else [] for name in imported}
        env.SConscript(path, exports=stand_ins | known)
    env.Default(ALL)
