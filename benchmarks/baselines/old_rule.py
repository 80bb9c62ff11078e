"""The forks' check of one model: hash all of tinygrad_repo, the script, the ONNX file and the outputs."""

import hashlib
import json
import sys
from pathlib import Path


def digest(*parts: bytes | Path) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, bytes):
            hasher.update(part)
            continue
        with part.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()


models, name, flags = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
found = (path for path in Path("tinygrad_repo").rglob("*") if path.is_file())
kept = sorted(path for path in found if not any(part[0] == "." or part == "__pycache__" for part in path.parts))
tree = digest(*(part for path in kept for part in (bytes(path), path)))
record = json.loads((models / "prebuilt_check.json").read_text())[name]
assert record["signature"] == digest((flags + tree).encode(), Path("get_model_metadata.py"), models / f"{name}.onnx")
assert all(digest(models / file) == pinned for file, pinned in record["outputs"].items())
