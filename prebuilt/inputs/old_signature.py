"""The signature of the forks' own prebuilt_models.py. docs/formats.md defines it."""

import hashlib
import os

from prebuilt.storage import files
from prebuilt.storage.digests import Digests, of_bytes

METADATA_SCRIPT = "get_model_metadata.py"


def _tree_files(checkout: str) -> list[str]:
    found = []
    for parent, folders, names in os.walk(checkout):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        found += [os.path.join(parent, name) for name in names if not name.startswith(".")]
    return sorted(filter(os.path.isfile, found), key=lambda path: path.split(os.sep))


def compute(spelling: str, root: str, checkout: str, script: str, onnx: str, digests: Digests) -> str:
    tree = _tree_files(checkout)

    def tree_digest(_: list[str]) -> str:
        hasher = hashlib.sha256()
        for path in tree:
            hasher.update(os.fsencode(os.path.relpath(path, root)))
            with open(path, "rb", buffering=0) as file:
                hashlib.file_digest(file, lambda: hasher)
        return hasher.hexdigest()

    def signature(paths: list[str]) -> str:
        return of_bytes([paths[-1], *paths[:-1]], start.encode())

    start = spelling + (digests.remember("old tree", tree, tree_digest) if tree else tree_digest(tree))
    return digests.remember(f"signature {start}", [*files.parts(onnx), script], signature)
