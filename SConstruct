"""Builds examples/ with the plugin. Run it as ./dev scons."""

import importlib.util

env = Environment(tools=["prebuilt_models"])
profiles = ["cpu", "qcom-ir3"] if importlib.util.find_spec("tinymesa") else ["cpu"]
SConscript("examples/selfdrive/modeld/SConscript", exports=["env", "profiles"])
Default("examples")
