"""Builds examples/ with the plugin. Run it as ./dev scons."""

import importlib.util

env = Environment(tools=["prebuilt_models"])
profiles = ["cpu"] + ["qcom-ir3"] * bool(importlib.util.find_spec("tinymesa"))
SConscript("examples/selfdrive/modeld/SConscript", exports=["env", "profiles"])
Default("examples")
