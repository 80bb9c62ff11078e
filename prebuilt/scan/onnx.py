"""Reads an ONNX file's interface and external-data names, skipping the weights.

Reuse must work without the onnx package, so this walks the protobuf itself. Field numbers are onnx.proto's.
"""

import os
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

from prebuilt.errors import NotOnnxError, PrebuiltError, unknown
from prebuilt.storage import files

MAX_DEPTH = 32
MAX_TEXT_BYTES = 16 << 20
_FLOAT16 = 10
_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    _FLOAT16: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
}
Span = tuple[int, int]


class Value(NamedTuple):
    dtype: str  # numpy's name, or "unsupported"
    shape: tuple[int, ...]  # 0 for a symbolic dimension


class Model(NamedTuple):
    inputs: dict[str, Value]  # without the weights that old exporters list as inputs
    outputs: dict[str, Value]
    properties: dict[str, str]
    external: list[str]  # relative to the model's folder
    has_float16: bool
    is_quantised: bool


class _Malformed(Exception):
    pass


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.external: set[str] = set()
        self.has_float16 = False

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self.file.read(1)):
                raise _Malformed("it is cut short")
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise _Malformed(f"byte {self.file.tell()} is not protobuf")

    def fields(self, span: Span) -> Iterator[tuple[int, int | Span]]:
        at, end = span
        while at < end:
            self.file.seek(at)
            number, wire = divmod(self.varint(), 8)
            if number == 0 or wire not in (0, 1, 2, 5):
                raise _Malformed(f"byte {at} is not protobuf")
            value = self.varint() if wire in (0, 2) else 0
            start = self.file.tell()
            at = start + {0: 0, 1: 8, 2: value, 5: 4}[wire]
            if at > end:
                raise _Malformed("it is cut short")
            yield number, (start, at) if wire == 2 else value

    def spans(self, span: Span, *path: int) -> Iterator[Span]:
        """The nested messages reached by these field numbers."""
        for number, value in self.fields(span):
            if number == path[0] and isinstance(value, tuple):
                yield from self.spans(value, *path[1:]) if path[1:] else [value]

    def number(self, span: Span, field: int) -> int:
        return next((v for number, v in self.fields(span) if number == field and isinstance(v, int)), 0)

    def text(self, span: Span, field: int) -> str:
        start, end = next(self.spans(span, field), (0, 0))
        if end - start > MAX_TEXT_BYTES:
            raise _Malformed(f"a string is over the limit of {MAX_TEXT_BYTES >> 20} MiB")
        self.file.seek(start)
        return self.file.read(end - start).decode(errors="replace")

    def pairs(self, span: Span, field: int) -> dict[str, str]:
        return {self.text(pair, 1): self.text(pair, 2) for pair in self.spans(span, field)}

    def values(self, graph: Span, field: int) -> dict[str, Value]:
        found = {}
        for info in self.spans(graph, field):
            tensor = next(self.spans(info, 2, 1), (0, 0))
            sizes = [self.number(dimension, 1) for dimension in self.spans(tensor, 2, 1)]
            shape = tuple(size if size < 1 << 63 else 0 for size in sizes)  # some exporters write -1
            found[self.text(info, 1)] = Value(_DTYPES.get(self.number(tensor, 1), "unsupported"), shape)
        return found

    def tensor(self, span: Span) -> None:
        self.has_float16 |= self.number(span, 2) == _FLOAT16
        if self.number(span, 14) == 1:
            self.external.add(self.pairs(span, 13).get("location", ""))

    # Where each kind of message can hold a tensor, directly or further down.
    _HOLDERS = {
        "model": {7: "graph", 25: "function"},
        "function": {7: "node"},
        "graph": {1: "node", 5: "tensor", 15: "sparse"},
        "node": {5: "attribute"},
        "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
        "sparse": {1: "tensor", 2: "tensor"},
    }

    def find_tensors(self, span: Span, kind: str, depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise _Malformed(f"its graphs nest deeper than the limit of {MAX_DEPTH}")
        for number, value in self.fields(span):
            inner = self._HOLDERS[kind].get(number)
            if inner == "tensor" and isinstance(value, tuple):
                self.tensor(value)
            elif inner and isinstance(value, tuple):
                self.find_tensors(value, inner, depth + (inner == "graph"))

    def model(self) -> Model:
        whole = 0, self.file.seek(0, os.SEEK_END)
        if not whole[1]:
            raise _Malformed("it is empty")
        self.find_tensors(whole, "model")
        graph = next(self.spans(whole, 7), (0, 0))
        if not (outputs := self.values(graph, 12)):
            raise _Malformed("it has no graph with an output")
        if not any(self.spans(whole, 8)):
            raise _Malformed("it names no operator set, so it may be cut short")
        weights = {self.text(tensor, 8) for tensor in self.spans(graph, 5)}
        inputs = {name: value for name, value in self.values(graph, 11).items() if name not in weights}
        is_quantised = any(self.text(node, 4) == "QuantizeLinear" for node in self.spans(graph, 1))
        return Model(inputs, outputs, self.pairs(whole, 14), sorted(self.external), self.has_float16, is_quantised)


def read(path: files.StrPath, name: str = "") -> Model:
    """`name` is what messages call the file."""
    name = name or os.path.basename(path)
    with files.open_joined(path) as file:
        if files.pointer_oid(file.read(files.POINTER_BYTES + 1)):
            raise PrebuiltError(f"{name} is a Git LFS pointer", "run git lfs pull")
        try:
            model = _Reader(file).model()
        except _Malformed as error:
            raise NotOnnxError(f"{name} is not an ONNX model: {error}", "restore it or export it again") from None
    folder = os.path.realpath(os.path.dirname(os.path.abspath(path)))
    for location in model.external:
        plain = location and "\0" not in location and not os.path.isabs(location)
        if not plain or ".." in location.split("/") or not _is_inside(folder, location):
            raise PrebuiltError(
                f"{name} keeps weights in {location!r}, outside its folder", "export it with its data beside it"
            )
    return model._replace(external=sorted({os.path.normpath(location) for location in model.external}))


def _is_inside(folder: str, location: str) -> bool:
    return os.path.realpath(os.path.join(folder, location)).startswith(folder.rstrip(os.sep) + os.sep)


def as_called(
    inputs: dict[str, Value], input_shapes: Mapping[str, list[int]], source: str = "the model"
) -> dict[str, Value]:
    """The inputs as openpilot passes them: float16 as float32, and a symbolic dimension as 1 unless it is set."""
    for name, shape in input_shapes.items():
        if name not in inputs:
            raise unknown(f"input of {source} in input_shapes:", name, inputs)
        declared = inputs[name].shape
        if len(declared) != len(shape) or any(b < 1 or a not in (0, b) for a, b in zip(declared, shape, strict=True)):
            raise PrebuiltError(
                f"input_shapes gives {name} the shape {tuple(shape)}, but {source} declares {declared}",
                "set only the symbolic dimensions, shown as 0",
            )
    called = {}
    for name, (dtype, declared) in sorted(inputs.items()):
        if dtype == "unsupported":
            raise PrebuiltError(f"{source}: the input {name} is not a tensor of numbers", "export it as one")
        sizes = input_shapes.get(name) or [size or 1 for size in declared]
        called[name] = Value(dtype.replace("float16", "float32"), tuple(sizes))
    return called
