"""First on a child's PYTHONPATH, so that every Python process of a compile runs our start-up hooks."""

import importlib.util
import os
import sys

# Load the package by path: its parent folder may hold anything, and must not join sys.path.
_package = os.path.normpath(os.path.join(os.path.abspath(__file__), "../../../.."))
_spec = importlib.util.spec_from_file_location("prebuilt", os.path.join(_package, "__init__.py"))
assert _spec and _spec.loader
sys.modules["prebuilt"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["prebuilt"])
try:
    importlib.import_module("prebuilt.worker.inject.startup").install()
except Exception as error:
    # Python would only warn, then compile with a tinygrad that nobody hashed.
    print(f"prebuilt: {error}", file=sys.stderr, flush=True)
    os._exit(1)
