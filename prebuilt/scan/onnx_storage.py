"""onnx.proto lets a file say one thing in several ways, and tinygrad reads only some of them.

This finds the others, and writes a copy that says the same in tinygrad's way.
"""

import array
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from prebuilt.errors import PrebuiltError
from prebuilt.scan import onnx, protobuf
from prebuilt.scan import onnx_schema as schema
from prebuilt.scan.onnx_schema import (
    AttributeField,
    DimensionField,
    GraphField,
    ModelField,
    NodeField,
    TensorField,
    TensorTypeField,
)
from prebuilt.scan.protobuf import Message, Span, Wire, integer_field, sized_field
from prebuilt.storage import files

_FLOAT_FIELDS = (TensorField.FLOAT_DATA, TensorField.DOUBLE_DATA)
_INTEGER_FIELDS = (TensorField.INT32_DATA, TensorField.INT64_DATA, TensorField.UINT64_DATA)
_DATA_FIELDS = (TensorField.RAW_DATA, *_FLOAT_FIELDS, *_INTEGER_FIELDS)
_EXTERNAL_FIELDS = (TensorField.EXTERNAL_DATA, TensorField.DATA_LOCATION)
_UNSIGNED_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
_ZEROS = {
    AttributeField.FLOAT: protobuf.tag(AttributeField.FLOAT, Wire.FIXED32) + bytes(4),
    AttributeField.INT: integer_field(AttributeField.INT, 0),
    AttributeField.STRING: sized_field(AttributeField.STRING, b""),
}


class Habit(NamedTuple):
    """A message that tinygrad would misread."""

    description: str
    span: Span
    mended: bytes | None  # None to leave it out


def first_habit(path: files.StrPath) -> Habit | None:
    with onnx.opened(path) as root:
        return next(_graph_habits(root.child(ModelField.GRAPH), Path(path).parent), None)


def mended(path: Path, folder: Path, input_shapes: Mapping[str, list[int]]) -> Path:
    """The model as tinygrad reads it rightly: `path` itself, or if need be a copy in `folder`."""
    with onnx.opened(path) as root:
        graph = root.child(ModelField.GRAPH)
        habits = (*_graph_habits(graph, path.parent), *_unused_domains(root), *_free_shapes(graph, input_shapes))
        if not habits:
            return path
        folder.mkdir()
        with open(folder / path.name, "wb") as copy:
            for piece in protobuf.rewritten(root, {habit.span: habit.mended for habit in habits}):
                _write(root, piece, copy)
    for name in onnx.read(path).external:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        files.join([str(path.parent / name)], folder / name)
    return folder / path.name


def float_constants(path: files.StrPath) -> Iterator[tuple[str, bytes]]:
    """The type, as numpy names it, and the bytes of each."""
    with onnx.opened(path) as root:
        for tensor in _tensors(root.child(ModelField.GRAPH), Path(path).parent):
            if tensor.type.name.startswith("float"):
                yield tensor.type.name, tensor.raw_data()


def _write(root: Message, piece: Span | bytes, copy: BinaryIO) -> None:
    if isinstance(piece, bytes):
        copy.write(piece)
        return
    for start in range(piece.start, piece.end, files.BLOCK):
        copy.write(root.read(Span(start, min(start + files.BLOCK, piece.end))))


def _nodes(graph: Message) -> Iterator[Message]:
    for each in _graphs(graph):
        yield from each.children(GraphField.NODE)


def _graphs(graph: Message) -> Iterator[Message]:
    yield graph
    for node in graph.children(GraphField.NODE):
        for attribute in node.children(NodeField.ATTRIBUTE):
            for inner in attribute.children(AttributeField.GRAPH):
                yield from _graphs(inner)


def _tensors(graph: Message, folder: Path) -> list["_Tensor"]:
    """The weights and constants of the types that we can read."""
    named = []
    for each in _graphs(graph):
        named += [(tensor.text(TensorField.NAME), tensor) for tensor in each.children(GraphField.INITIALIZER)]
        for sparse in each.children(GraphField.SPARSE_INITIALIZER):
            name = sparse.child(schema.SparseField.VALUES).text(TensorField.NAME)
            raise PrebuiltError(f"its constant {name} is sparse, which tinygrad does not read", "export it dense")
    for node in _nodes(graph):
        for attribute in node.children(NodeField.ATTRIBUTE):
            named += [(node.text(NodeField.OUTPUT), tensor) for tensor in attribute.children(AttributeField.TENSOR)]
    return [
        _Tensor(name, tensor, folder)
        for name, tensor in named
        if tensor.integer(TensorField.DATA_TYPE) in schema.ELEMENT_TYPES
    ]


def _graph_habits(graph: Message, folder: Path) -> Iterator[Habit]:
    for tensor in _tensors(graph, folder):
        yield from tensor.habits()
    for node in _nodes(graph):
        for attribute in node.children(NodeField.ATTRIBUTE):
            yield from _attribute_habits(node.text(NodeField.OUTPUT), attribute)


class _Tensor:
    def __init__(self, name: str, message: Message, folder: Path) -> None:
        self.name, self.message = name, message
        self.type = schema.ELEMENT_TYPES[message.integer(TensorField.DATA_TYPE)]
        self.shape = tuple(message.integers(TensorField.DIMS))
        self.size = math.prod(self.shape) * self.type.size
        self.is_external = bool(message.integer(TensorField.DATA_LOCATION))
        self.place = onnx.pairs(message, TensorField.EXTERNAL_DATA)
        self.file = folder / self.place.get("location", "")

    def habits(self) -> Iterator[Habit]:
        if self.message.all(TensorField.SEGMENT):
            raise PrebuiltError(
                f"its constant {self.name} is in segments, which tinygrad does not read", "export it whole"
            )
        if self.type.name == "bfloat16" and not self.shape:
            raise PrebuiltError(
                f"its constant {self.name} is a bfloat16 scalar, which tinygrad does not read", "give it the shape [1]"
            )
        if how := self._odd_storage():
            dims = b"".join(integer_field(TensorField.DIMS, size) for size in self.shape)
            rest = self.message.without(TensorField.DIMS, *_DATA_FIELDS, *_EXTERNAL_FIELDS)
            mended = dims + rest + sized_field(TensorField.RAW_DATA, self.raw_data())
            yield Habit(f"its constant {self.name} is stored {how}", self.message.span, mended)

    def _odd_storage(self) -> str:
        stored = self.message.all(*_DATA_FIELDS)
        if any(field.wire == Wire.SIZED for field in self.message.all(TensorField.DIMS)):
            return "with its dimensions packed"
        if self.is_external:
            _, length = self._external_span()
            if stored or ("length" not in self.place and length > self.size):
                return "in another file, with no length or with values of its own too"
            self._require_size(length)
            return ""
        if not stored:
            return "with no field for its values"
        if len(stored) > 1 or stored[0].wire != Wire.SIZED:
            return "in several pieces"
        if stored[0].number not in (TensorField.RAW_DATA, self.type.field):
            return "in the field of another type"
        if stored[0].number not in _INTEGER_FIELDS:
            self._require_size(stored[0].payload.size)
        elif self.type.name in ("float16", "bfloat16") and any(self.message.integers(self.type.field)):
            return f"as {self.type.name} in int32_data"  # tinygrad takes the bit patterns for the values
        return ""

    def _external_span(self) -> tuple[int, int]:
        offset, length = self.place.get("offset", "0"), self.place.get("length")
        if not (offset + (length or "")).isdecimal():
            raise PrebuiltError(f"its constant {self.name} has no valid offset and length", "export the model again")
        left = max(os.path.getsize(self.file) - int(offset or 0), 0)
        return int(offset or 0), min(int(length), left) if length else left

    def _require_size(self, size: int) -> None:
        if size != self.size:
            raise PrebuiltError(
                f"its constant {self.name} holds {size} bytes, and {self.type.name} {self.shape} takes {self.size}",
                "restore the model, or export it again",
            )

    def raw_data(self) -> bytes:
        message = self.message
        if self.is_external:
            offset, length = self._external_span()
            with open(self.file, "rb") as file:
                file.seek(offset)
                data = file.read(min(length, self.size))
        elif raw := message.all(TensorField.RAW_DATA):
            data = message.read(raw[-1].payload)
        elif self.type.field in _FLOAT_FIELDS:
            data = b"".join(message.read(field.payload) for field in message.all(self.type.field))
        else:
            limit = 1 << 8 * self.type.size
            patterns = (value % limit for value in message.integers(self.type.field))
            data = array.array(_UNSIGNED_CODES[self.type.size], patterns).tobytes()
        self._require_size(len(data))
        return data


def _attribute_habits(output: str, attribute: Message) -> Iterator[Habit]:
    """A writer that uses proto3 packs lists, and leaves a zero out."""
    field = schema.ATTRIBUTE_TYPES.get(attribute.integer(AttributeField.TYPE))
    if field is None:
        return
    stored = attribute.all(field)
    is_packed = any(each.wire == Wire.SIZED for each in stored)
    if field in _ZEROS and not stored:
        value = _ZEROS[field]
    elif field == AttributeField.INTS and is_packed:
        value = b"".join(integer_field(field, each) for each in attribute.integers(field))
    elif field == AttributeField.FLOATS and is_packed:
        data = b"".join(attribute.read(each.payload) for each in stored)
        value = b"".join(protobuf.tag(field, Wire.FIXED32) + data[at : at + 4] for at in range(0, len(data), 4))
    else:
        return
    description = (
        f"the attribute {attribute.text(AttributeField.NAME)} of the node that makes {output} is in proto3's form"
    )
    yield Habit(description, attribute.span, attribute.without(field) + value)


def _unused_domains(root: Message) -> Iterator[Habit]:
    """tinygrad stops at a domain that it does not know, even if no node is of it."""
    imports = {opset.text(schema.OpsetField.DOMAIN): opset for opset in root.children(ModelField.OPSET_IMPORT)}
    if others := imports.keys() - {"", "ai.onnx"}:
        for domain in others - {node.text(NodeField.DOMAIN) for node in _nodes(root.child(ModelField.GRAPH))}:
            yield Habit(f"it imports the domain {domain}", imports[domain].span, None)


def _free_shapes(graph: Message, input_shapes: Mapping[str, list[int]]) -> Iterator[Habit]:
    """tinygrad takes -1 for a size, and two dimensions named `?` for one. It is given the shape that is compiled."""
    for name, value in onnx.inputs_of(graph).items():
        dimensions = onnx.dimensions(value)
        sizes = [dimension.integer(DimensionField.VALUE) for dimension in dimensions]
        if any(
            dimension.all(DimensionField.VALUE) and not size for dimension, size in zip(dimensions, sizes, strict=True)
        ):
            raise PrebuiltError(f"its input {name} has a dimension of size 0", "export the model without that input")
        named = [bool(dimension.text(DimensionField.PARAM)) for dimension in dimensions]
        shape = input_shapes.get(name) or [
            size if is_named else max(size, 1) for size, is_named in zip(sizes, named, strict=True)
        ]
        if shape != sizes:
            fixed = (
                sized_field(schema.ShapeField.DIM, integer_field(DimensionField.VALUE, size or 1)) for size in shape
            )
            mended = value.without(TensorTypeField.SHAPE) + sized_field(TensorTypeField.SHAPE, b"".join(fixed))
            yield Habit(f"its input {name} has free dimensions", value.span, mended)
