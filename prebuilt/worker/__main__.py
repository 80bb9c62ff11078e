"""`python -m prebuilt.worker REQUEST RESULT`: run one task, from a JSON request to a JSON result."""

import atexit
import gc
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

from prebuilt.core.errors import PrebuiltError
from prebuilt.worker import compat


def main(request_path: str, result_path: str) -> None:
    gc.disable()  # tinygrad's graphs are large and have no cycles: collecting only costs time
    request = json.loads(Path(request_path).read_text())
    module, function = request.pop("task").rsplit(".", 1)
    try:
        result = {"value": getattr(importlib.import_module(f"prebuilt.worker.{module}"), function)(**request)}
    except PrebuiltError as error:
        result = {"error": str(error)}
    except Exception as error:
        traceback.print_exc()
        cause = compat.known_cause(error)
        result = {"error": cause} if cause else {"crash": f"{type(error).__name__}: {error}"}
    Path(result_path).write_text(json.dumps(result))
    atexit._run_exitfuncs()  # devices get to close; taking the graphs apart object by object is skipped
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
