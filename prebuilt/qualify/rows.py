"""Stacked .npy files, read and written a row at a time, so that memory does not grow with the count."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prebuilt.core import digests, durable, files
from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError

Arrays = dict[str, NDArray[Any]]


def mapped(path: files.StrPath, place: str) -> NDArray[Any]:
    """Map it again for each row: pages count as our memory for as long as a mapping lives."""
    with open(path, "rb") as file:
        start = file.read(files.POINTER_BYTES)
    if files.pointer_oid(start):
        raise PrebuiltError(f"{place} is a Git LFS pointer; run git lfs pull")
    try:
        if not start.startswith(np.lib.format.MAGIC_PREFIX):
            raise ValueError("it does not start like a .npy file")
        array: NDArray[Any] = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # numpy's header parser raises many kinds
        raise PrebuiltError(f"{place} is not a plain numeric array ({error}); save it again with numpy.save") from None
    return array


def read(folder: files.StrPath, described: Json, index: int) -> Arrays:
    return {name: np.array(mapped(Path(folder, a["file"]), a["file"])[index]) for name, a in described.items()}


def write(folder: Path, prefix: str, count: int, rows: Iterable[Arrays]) -> Json:
    """One file for each name. Returns what a manifest says of them."""
    described: Json = {}
    for row in rows:
        for name, array in row.items():
            if name not in described:
                file = f"{prefix}-{len(described)}-{re.sub(r'[^A-Za-z0-9_]', '_', name)[:64]}.npy"
                described[name] = {"file": file, "dtype": array.dtype.name, "shape": list(array.shape), "rows": count}
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": (count, *array.shape)}
                with open(folder / file, "wb") as output:
                    np.lib.format.write_array_header_1_0(output, header)
            if list(array.shape) != described[name]["shape"]:
                raise PrebuiltError(f"the shape of {name} varies between samples; export a model with fixed shapes")
            with open(folder / described[name]["file"], "ab") as output:
                output.write(array.tobytes())
    for array in described.values():
        durable.flush(path := os.path.join(folder, array["file"]))
        array["sha256"] = digests.of_bytes([path])
    return described
