"""./dev bench [GROUP...]: prints the table of docs/performance.md."""

import sys
import tempfile
from pathlib import Path

from benchmarks import checks, compiles

GROUPS = {"checks": checks.run, "scaling": checks.scaling, "memory": checks.memory, "compiles": compiles.run}

if not set(sys.argv[1:]) <= GROUPS.keys():
    sys.exit(f"choose from {', '.join(GROUPS)}")
print("| work | scons-prebuilt | baseline | target | met |\n|---|---|---|---|---|")
for name in sys.argv[1:] or GROUPS:
    with tempfile.TemporaryDirectory() as scratch:
        GROUPS[name](Path(scratch))
