"""samples.json, which pins a sample set. docs/formats.md gives the layout."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from prebuilt.errors import PrebuiltError
from prebuilt.storage import documents, typed
from prebuilt.storage.digests import Digests, sha256
from prebuilt.storage.documents import Json
from prebuilt.storage.typed import Digest, FileName, Label

NAME, REPORT = "samples.json", "VERIFY.json"
FORMAT = 1
DEFAULT_COUNT = 16  # of the synthetic samples that stand in where none are named


class ArrayFile(NamedTuple):
    """A .npy file with a row for each sample."""

    file: FileName
    sha256: Digest
    dtype: str
    shape: tuple[int, ...]  # of a row
    rows: int
    range: tuple[float, ...] | None = None
    others: Json = {}


ArrayFiles = dict[str, ArrayFile]


class Share(NamedTuple):
    expected: float
    tolerance: float


class Groups(NamedTuple):
    labels: list[Label]
    shares: Mapping[Label, Share] = {}


class Reference(NamedTuple):
    model: Digest
    outputs: ArrayFiles


class Manifest(NamedTuple):
    format: int
    count: int  # type: ignore[assignment]
    synthetic: bool
    inputs: ArrayFiles
    order: list[int]
    seed: int | None = None
    groups: Groups | None = None
    parent: Digest | None = None
    reference: Reference | None = None
    complete: bool = False
    others: Json = {}

    def arrays(self) -> list[tuple[str, ArrayFile]]:
        return [*self.inputs.items(), *(self.reference.outputs.items() if self.reference else ())]


def is_set(path: str) -> bool:
    return os.path.isfile(os.path.join(path, NAME))


def digest(manifest: Manifest) -> str:
    return documents.digest(typed.to_json(manifest))


def share_tolerance(expected: float, count: int) -> float:
    """Three standard errors of a share, and one sample for rounding."""
    return round(3 * math.sqrt(expected * (1 - expected) / count) + 1 / count, 6)


def read(folder: str) -> Manifest:
    path = os.path.join(folder, NAME)
    if not is_set(folder):
        raise PrebuiltError(f"{folder} has no {NAME}", "make a set with prebuilt samples make")
    document = documents.read(path)
    documents.check_format(document, FORMAT, path)
    manifest = typed.parse(Manifest, document, path)
    if fault := inconsistency(manifest):
        raise PrebuiltError(f"{path}: {fault}", "make the set again")
    return manifest


def inconsistency(manifest: Manifest) -> str:
    count = manifest.count
    if not manifest.complete:
        return "it is not marked complete"
    if count < 1 or not manifest.inputs:
        return "it holds no samples"
    if len(manifest.order) != count or sorted(manifest.order) != list(range(count)):
        return f"its order is not a permutation of 0 to {count - 1}"
    for name, array in manifest.arrays():
        if array.rows != count:
            return f"{name} has {array.rows} rows, expected {count}"
        if array.range is not None and len(array.range) != 2:
            return f"the range of {name} is not a low and a high value"
    return _group_fault(manifest.groups, count) if manifest.groups else ""


def _group_fault(groups: Groups, count: int) -> str:
    if len(groups.labels) != count:
        return f"it has {len(groups.labels)} group labels, expected {count}"
    counts = Counter(groups.labels)
    for label, (expected, tolerance) in groups.shares.items():
        actual = counts[label] / count
        if not 0 <= expected <= 1 or tolerance > share_tolerance(expected, count):
            return f"the share or tolerance of the group {label} does not suit {count} samples"
        if abs(actual - expected) > tolerance or (expected and not actual):
            return f"the group {label} is {actual:.1%} of it, expected {expected:.1%} within {tolerance:.1%}"
    return ""


def source_files(path: str) -> list[str]:
    """The .npy and .npz files at a path that is not a sample set. Other files are ignored."""
    if not os.path.isdir(path):
        return [path]
    names = sorted(name for name in os.listdir(path) if name.lower().endswith((".npy", ".npz")) and name[0] != ".")
    return [os.path.join(path, name) for name in names]


def identity(path: str | None, known: Digests) -> str | None:
    """The digest that identifies these samples in a receipt. None if they are absent."""
    if path is None:
        return sha256(f"synthetic {DEFAULT_COUNT}".encode())
    if is_set(path):
        return known.remember("samples", [os.path.join(path, NAME)], lambda _: digest(read(path)))
    if not os.path.exists(path):
        return None
    return documents.digest([known.of_parts([file]).digest for file in source_files(path)])


def model_digest(onnx_digests: list[str]) -> str:
    """The ONNX file's own digest, unless it has external data: then one over them all."""
    return onnx_digests[0] if len(onnx_digests) == 1 else documents.digest(sorted(onnx_digests))
