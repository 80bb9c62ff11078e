"""Stacked .npy files, read and written a row at a time, so that memory does not grow with the count."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prebuilt.errors import PrebuiltError
from prebuilt.inputs.sample_manifest import ArrayFile, ArrayFiles
from prebuilt.storage import digests, durable, files

Array = NDArray[Any]
Arrays = dict[str, Array]


def mapped(path: files.StrPath, place: str) -> Array:
    """Memory-map a .npy file. Call it again for each row, since pages count as our memory while a mapping lives."""
    with open(path, "rb") as file:
        start = file.read(files.POINTER_BYTES)
    if files.pointer_oid(start):
        raise PrebuiltError(f"{place} is a Git LFS pointer", "run git lfs pull")
    try:
        if not start.startswith(np.lib.format.MAGIC_PREFIX):
            raise ValueError("it does not start like a .npy file")
        array: Array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # numpy's header parser raises many kinds
        raise PrebuiltError(
            f"{place} is not a plain numeric array ({error})", "save it again with numpy.save"
        ) from None
    return array


def read(folder: files.StrPath, described: ArrayFiles, index: int) -> Arrays:
    return {name: np.array(mapped(Path(folder, each.file), each.file)[index]) for name, each in described.items()}


def write(folder: Path, prefix: str, count: int, rows: Iterable[Arrays]) -> ArrayFiles:
    """One file for each name. Returns what a manifest says of them."""
    described: ArrayFiles = {}
    for row in rows:
        for name, array in row.items():
            if name not in described:
                file = f"{prefix}-{len(described)}-{re.sub(r'[^A-Za-z0-9_]', '_', name)[:64]}.npy"
                described[name] = ArrayFile(file, "", array.dtype.name, array.shape, count)
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": (count, *array.shape)}
                with open(folder / file, "wb") as output:
                    np.lib.format.write_array_header_1_0(output, header)
            if array.shape != described[name].shape:
                raise PrebuiltError(f"the shape of {name} varies between samples", "export a model with fixed shapes")
            with open(folder / described[name].file, "ab") as output:
                output.write(array.tobytes())
    for each in described.values():
        durable.flush(folder / each.file)
    return {name: each._replace(sha256=digests.of_bytes([folder / each.file])) for name, each in described.items()}
