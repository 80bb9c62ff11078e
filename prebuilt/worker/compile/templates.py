"""Keeps the built-in compiler's capture without its weights, so that new weights need no capture.

A graph cannot depend on a value that Python never saw. So a template holds for any weights of the same shapes, but
for those that tinygrad read, such as a Resize's scales: it names these, and they must be equal. It holds nothing that
was computed from a weight. The kernels that a JIT runs only once, as it prunes them, compute that again.
"""

import contextlib
import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

from tinygrad import Device, Tensor
from tinygrad.device import Buffer
from tinygrad.engine import jit as tinygrad_jit
from tinygrad.helpers import getenv
from tinygrad.uop import ops

from prebuilt import worker
from prebuilt.inputs import onnx
from prebuilt.inputs.onnx_schema import ModelField
from prebuilt.jobs.tasks.compiling import StagedModel
from prebuilt.loading import devices
from prebuilt.records import flags
from prebuilt.storage import digests
from prebuilt.worker import compat
from prebuilt.worker.compile import saving
from prebuilt.worker.compile.model import Function, Parts
from prebuilt.worker.inject import kernel_cache
from prebuilt.worker.settings import SETTINGS

_FROM_PYTHON = ("PYTHON", "NPY")  # the devices of the constants that an operator makes


class _Header(NamedTuple):
    read_weights: dict[str, str]  # by name, the digest of each that tinygrad read
    numbers: range  # that its buffers took


class _Unfit(Exception):
    """The capture holds data that may have come from a weight."""


class Template:
    """Make it before the model's first tensor."""

    def __init__(self, model: StagedModel, parts: Parts) -> None:
        self._weights, self._key = parts.weights, _key(model, parts)
        self._first_number = next(ops.UOp.unique_num)
        self._read: set[Any] = set()
        self._given: set[Any] = set()
        self._once: Any = None

    def filled(self) -> Any:
        """The JIT with these weights, or None."""
        if not self._key or not (data := kernel_cache.kept().read(self._key)):
            return None
        header = pickle.load(stream := io.BytesIO(data))
        if header.read_weights != self._digests(header.read_weights) or header.numbers.start != self._first_number:
            return None
        # Its buffers keep their numbers, so the pickle has the bytes that a capture would give.
        ops.UOp.unique_num, ops.UOp.load_ticket = itertools.count(header.numbers.stop), 0
        jit, once, weights, in_use = pickle.load(stream)
        for uop in in_use:
            _ = uop.buffer
        for name, buffer in weights.items():
            compat.copy_in(buffer, self._weights[name].data)
        tinygrad_jit.run_linear(once, {})
        return jit

    @contextlib.contextmanager
    def recording(self, function: Function) -> Iterator[Callable[..., Any]]:
        """Around the first two calls of a JIT, which is to be made of the function yielded."""
        prune = tinygrad_jit.prune_linear

        def pruned(linear: Any, *arguments: Any) -> Any:
            self._given = {buffer for buffer in _buffers([linear]) if buffer.is_allocated()}
            every_time, self._once = prune(linear, *arguments)
            for uop in _nodes([self._once]):  # an image's padding is never written, and is zero in a filled template
                if uop.op.name == "BUFFER" and not uop.buffer.is_allocated():
                    saving.fill(uop.buffer.allocate(), 0)
            return every_time, self._once

        tinygrad_jit.prune_linear = pruned
        try:
            yield self._noting_reads()(function)
        finally:
            tinygrad_jit.prune_linear = prune

    @contextlib.contextmanager
    def _noting_reads(self) -> Iterator[None]:
        def noting(method: Any) -> Any:
            def read(tensor: Any, *others: Any, **options: Any) -> Any:
                self._read |= _buffers(each.uop for each in (tensor, *others))
                return method(tensor, *others, **options)

            return read

        standard = Tensor.realize, Tensor._buffer
        Tensor.realize, Tensor._buffer = map(noting, standard)
        try:
            yield
        finally:
            Tensor.realize, Tensor._buffer = standard

    def keep(self, jit: Any, function: Function) -> None:
        """After the JIT is saved, which frees its scratch memory."""
        if not self._key:
            return
        weights = {name: tensor.uop.base.buffer for name, tensor in function.weights.items()}
        read = self._digests(name for name, buffer in weights.items() if buffer in self._read)
        computed = (_buffers([self._once]) | set(saving.results_of(jit))) - self._given
        constants = _buffers(tensor.uop for tensor in function.constants)
        in_use = [uop for uop in _nodes([jit.captured.linear]) if uop.op.name == "BUFFER" and uop in ops.buffers]
        stream = io.BytesIO()
        pickle.dump(_Header(read, range(self._first_number, next(ops.UOp.unique_num))), stream)
        with contextlib.suppress(_Unfit):
            _Pickler(stream, computed | set(weights.values()), constants).dump((jit, self._once, weights, in_use))
            kernel_cache.kept().write(self._key, stream.getvalue())

    def _digests(self, names: Iterable[str]) -> dict[str, str]:
        return {name: digests.sha256(bytes(self._weights[name].data)) for name in names}


def are_possible() -> bool:
    """A GPU's capture, or a beam search, rests on timings. Before 0.13 a JIT does not hand over what it prunes."""
    is_ours = devices.chosen() == flags.IR3 if SETTINGS.stand_in else devices.chosen().startswith("CPU")
    return is_ours and not getenv("BEAM") and not getenv("JITBEAM") and hasattr(tinygrad_jit, "prune_linear")


def _key(model: StagedModel, parts: Parts) -> str | None:
    """The file's properties are left out: each new checkpoint has its own."""
    with onnx.opened(parts.skeleton) as root:
        skeleton = root.without(ModelField.METADATA_PROPS)
    external = [parts.skeleton.parent / name for name in onnx.read(parts.skeleton).external]
    ours = digests.of_sources(worker.__path__[0])
    files = digests.of_bytes([*external, *filter(None, [SETTINGS.work_groups])])
    layout = {name: (weight.dtype, weight.shape) for name, weight in parts.weights.items()}
    called = model.interface, model.outputs, model.all_outputs
    return kernel_cache.key_for(Device.default, "template", skeleton, ours, files, repr((layout, called)))


def _nodes(roots: Iterable[Any]) -> Iterator[Any]:
    for root in roots:
        yield from root.toposort(gate=lambda uop: uop.op.name not in ("PROGRAM", "SINK"))  # not into kernels


def _buffers(roots: Iterable[Any]) -> set[Any]:
    return {ops.buffers[uop].base for uop in _nodes(roots) if uop in ops.buffers}


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], blanks: set[Any], constants: set[Any]) -> None:
        super().__init__(file, saving.PROTOCOL)
        self.blanks, self.constants = blanks, constants

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Buffer or value.base is not value or not value.is_allocated():
            return NotImplemented
        if value.device.startswith("DISK"):
            raise _Unfit
        if value in self.blanks:
            return _blank, (value.device, value.size, value.dtype, value.options, value.uop_refcount)
        if value not in self.constants and value.device not in _FROM_PYTHON:
            raise _Unfit
        return NotImplemented


def _blank(device: str, size: int, dtype: Any, options: Any, references: int) -> Any:
    buffer = Buffer(device, size, dtype, options=options, uop_refcount=references).allocate()
    saving.fill(buffer, 0)
    return buffer
