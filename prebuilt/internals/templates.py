"""Keeps the built-in compiler's capture without its weights, so that new weights need no capture.

A graph cannot depend on a value that Python never saw. So a template holds for any weights of the same shapes, but
for those that tinygrad read, such as a Resize's scales: it names these, and they must be equal. It holds nothing that
was computed from a weight. The kernels that a JIT runs only once, as it prunes them, compute that again.
"""

import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, NamedTuple

from prebuilt import internals
from prebuilt.internals import buffers, jits, patching, relying
from prebuilt.internals.patching import Patches
from prebuilt.storage import digests

_FROM_PYTHON = ("PYTHON", "NPY")  # the devices of the constants that an operator makes


class _Header(NamedTuple):
    read_weights: dict[str, str]  # by name, the digest of each that tinygrad read
    numbers: range  # the numbers of its buffers


class _Unfit(Exception):
    """The capture holds data that may have come from a weight."""


class Template:
    @relying()
    def __init__(self, weights: Mapping[str, bytearray | memoryview]) -> None:
        """Create this before the model's first tensor."""
        from tinygrad import Tensor

        self._prune, self._uop_class = internals.require("prune_linear"), internals.require("UOp")
        _ = Tensor._buffer, internals.require("run_linear"), _allocated()
        self._weights, self._first_number = weights, next(self._uop_class.unique_num)
        self._read: set[Any] = set()
        self._given: set[Any] = set()
        self._once: Any = None

    @relying()
    def filled(self, data: bytes) -> Any:
        """The template's JIT with these weights in it, or None if the template does not fit them."""
        header = pickle.load(stream := io.BytesIO(data))
        if header.read_weights != self._digests(header.read_weights) or header.numbers.start != self._first_number:
            return None
        # Its buffers keep their numbers, so the pickle has the bytes that a capture would give.
        self._uop_class.unique_num, self._uop_class.load_ticket = itertools.count(header.numbers.stop), 0
        jit, once, weights, in_use = pickle.load(stream)
        for uop in in_use:
            _ = uop.buffer
        for name, buffer in weights.items():
            buffers.write(buffer, self._weights[name])
        internals.require("run_linear")(once, {})
        return jit

    def recording(self) -> Patches:
        """Patches to hold during the JIT's first two calls."""

        def pruned(prune: Any, linear: Any, *arguments: Any) -> Any:
            self._given = {buffer for buffer in _buffers([linear]) if buffer.is_allocated()}
            every_time, self._once = prune(linear, *arguments)
            for uop in jits.nodes(self._once):  # an image's padding is never written, and is zero in a filled template
                if uop.op is jits.ops().BUFFER and not uop.buffer.is_allocated():
                    buffers.fill(uop.buffer, 0)
            return every_time, self._once

        patches = Patches()
        patches.replace_everywhere(self._prune, patching.wrapped(self._prune, pruned))
        return patches

    def noting_reads(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the JIT's function, to note which weights tinygrad reads as Python values."""
        from tinygrad import Tensor

        def read(method: Any, tensor: Any, *others: Any, **options: Any) -> Any:
            self._read |= _buffers(each.uop for each in (tensor, *others))
            return method(tensor, *others, **options)

        def run(**inputs: Any) -> Any:
            with Patches() as patches:
                patches.wrap(Tensor, "realize", read)
                patches.wrap(Tensor, "_buffer", read)
                return function(**inputs)

        return run

    @relying()
    def of(self, jit: Any, weights: Mapping[str, Any], constants: Iterable[Any]) -> bytes | None:
        """Make the template.

        Call it after the JIT is saved, which frees its scratch memory. None if it would hold weights.
        """
        blanks = {name: tensor.uop.base.buffer for name, tensor in weights.items()}
        read = self._digests(name for name, buffer in blanks.items() if buffer in self._read)
        computed = (_buffers([self._once]) | set(jits.result_buffers(jit))) - self._given
        in_use = [uop for uop in jits.nodes(jits.graph(jit)) if uop.op is jits.ops().BUFFER and uop in _allocated()]
        stream = io.BytesIO()
        pickle.dump(_Header(read, range(self._first_number, next(self._uop_class.unique_num))), stream)
        try:
            pickler = _Pickler(stream, computed | set(blanks.values()), _buffers(each.uop for each in constants))
            pickler.dump((jit, self._once, blanks, in_use))
        except _Unfit:
            return None
        return stream.getvalue()

    def _digests(self, names: Iterable[str]) -> dict[str, str]:
        return {name: digests.sha256(bytes(self._weights[name])) for name in names}


def _allocated() -> Any:
    """The buffer of each node that has one."""
    from tinygrad.uop import ops

    return ops.buffers


def _buffers(roots: Iterable[Any]) -> set[Any]:
    known = _allocated()
    return {known[uop].base for root in roots for uop in jits.nodes(root) if uop in known}


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], blanks: set[Any], constants: set[Any]) -> None:
        super().__init__(file, pickle.DEFAULT_PROTOCOL)
        self.blanks, self.constants, self.buffer_class = blanks, constants, internals.require("Buffer")

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not self.buffer_class or value.base is not value or not value.is_allocated():
            return NotImplemented
        if value.device.startswith("DISK"):
            raise _Unfit
        if value in self.blanks:
            counts = {"uop_refcount": value.uop_refcount} if hasattr(value, "uop_refcount") else {}
            return _blank, (value.device, value.size, value.dtype, value.options, counts)
        if value not in self.constants and value.device not in _FROM_PYTHON:
            raise _Unfit
        return NotImplemented


def _blank(device: str, size: int, dtype: Any, options: Any, counts: dict[str, int]) -> Any:
    buffer = internals.require("Buffer")(device, size, dtype, options=options, **counts)
    buffers.fill(buffer, 0)
    return buffer
