"""Quickens tinygrad's reading of an ONNX file. It builds and schedules a graph for every piece that it reads."""

import functools
import io
import struct
import sys
import weakref
from types import ModuleType
from typing import Any

from prebuilt.protocol import LARGE_MODEL_BYTES
from prebuilt.worker import compat, hooks

_BLOCK_BYTES = 1 << 20
_PLAIN_READS = (["COPY", "BITCAST", "SHRINK", "BUFFER"], ["COPY", "RESHAPE", "BITCAST", "SHRINK", "BUFFER"])


def install() -> None:
    for name in ("tinygrad.nn.onnx", "tinygrad.frontend.onnx"):
        hooks.after_import(name, _read_in_large_blocks)
        hooks.after_import(name, _read_scalars_directly)
        hooks.after_import(name, _copy_weights_directly)


def _read_in_large_blocks(onnx: ModuleType) -> None:
    if not (reader_class := getattr(onnx, "PBBufferedReader", None)):
        return
    initialise = reader_class.__init__

    def buffered(reader: Any, *arguments: Any, **options: Any) -> None:
        initialise(reader, *arguments, **options)
        io.BufferedReader.__init__(reader, reader.raw, _BLOCK_BYTES)
        file = weakref.proxy(reader.raw)  # a cycle would keep the whole model in memory
        reader.raw.tell = functools.partial(getattr, file, "_position")  # else each field costs it a seek

    reader_class.__init__ = buffered


def _read_scalars_directly(onnx: ModuleType) -> None:
    """The parser makes a constant of each, by way of a copy to the device and one back."""
    if not (parser_class := getattr(onnx, "OnnxPBParser", None)):
        return
    parse = parser_class.parse

    @functools.wraps(parse)
    def with_scalars(*arguments: Any, **options: Any) -> Any:
        item = onnx.Tensor.item

        def from_file(scalar: Any) -> Any:
            if not (scalar.dtype.fmt and (data := _bytes_in_file(scalar))):
                return item(scalar)
            onnx.Device[scalar.device]  # as the copy would, opens it under the settings of this moment
            return struct.unpack(scalar.dtype.fmt, data)[0]

        onnx.Tensor.item = from_file
        try:
            return parse(*arguments, **options)
        finally:
            onnx.Tensor.item = item

    parser_class.parse = with_scalars


def _copy_weights_directly(onnx: ModuleType) -> None:
    """As a model is first run, which is when tinygrad would. A JIT's two calls then have one graph to schedule."""
    call = onnx.OnnxRunner.__call__

    @functools.wraps(call)
    def with_weights(runner: Any, *arguments: Any, **options: Any) -> Any:
        if not sys.modules["tinygrad.engine.realize"].capturing:  # else the copies belong in the capture
            used = (runner.graph_values.get(name) for node in runner.graph_nodes for name in node.inputs)
            _copy_if_small({each.uop: each for each in used if isinstance(each, onnx.Tensor)})
        return call(runner, *arguments, **options)

    onnx.OnnxRunner.__call__ = with_weights


def _copy_if_small(weights: dict[Any, Any]) -> None:
    """The forks that lower kernels start after this, and keep the copies when the script has dropped them."""
    unread = {uop: data for uop, weight in weights.items() if (data := _bytes_in_file(weight))}
    if 0 < sum(map(len, unread.values())) <= LARGE_MODEL_BYTES:
        copies = {uop: compat.tensor_with(data, uop.shape, uop.dtype, uop.device).uop for uop, data in unread.items()}
        sys.modules["tinygrad.tensor"]._apply_map_to_tensors(copies, "weights")


def _bytes_in_file(weight: Any) -> memoryview | None:
    """For a weight that is still as the parser left it, from tinygrad 0.12 on."""
    chain = [weight.uop]
    while chain[-1].op.name in ("COPY", "RESHAPE", "BITCAST", "SHRINK"):
        chain.append(chain[-1].src[0])
    if [uop.op.name for uop in chain] not in _PLAIN_READS or not isinstance(weight.device, str):
        return None
    *_, part, file = chain
    if not hasattr(part, "marg") or file.dtype.itemsize != 1 or not str(file.device).startswith("DISK:"):
        return None
    ((start, _),), opened = part.marg, file.buffer.ensure_allocated()
    return memoryview(opened.allocator._as_buffer(opened._buf))[start : start + weight.nbytes()]
