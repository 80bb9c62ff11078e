"""Loads a pickle in any container, with buffers of its own. This runs the pickle's code."""

import functools
import io
import os
import pickle
from collections.abc import Iterator
from typing import Any, BinaryIO

from prebuilt.loading.buffer_numbers import Renumbering
from prebuilt.storage import pickles

_COPY_BYTES = 32 << 20


class Loader(pickle.Unpickler):
    """`device` holds the block of the late-2026 container. Without one, tinygrad's default does."""

    def __init__(self, file: BinaryIO, device: str = "") -> None:
        self._file, self._device = file, device
        self._renumbering: Renumbering | None = None
        length = pickles.opcodes_length(file)
        self._data_start = file.tell() + (length or 0)
        if length is None:
            super().__init__(file)
        else:
            super().__init__(io.BytesIO(file.read(length)), buffers=_out_of_band(file, self._data_start))

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "UOp" or not hasattr(found, "unique_num"):
            return found
        self._renumbering = self._renumbering or Renumbering(found)
        return self._renumbering

    def persistent_load(self, pid: Any) -> Any:
        size, dtype, offset = pid
        if offset + size * dtype.itemsize > self._block.nbytes:
            raise pickles.BrokenPickle("it is cut short: a buffer ends beyond its block")
        return self._block.view(size, dtype, offset)

    @functools.cached_property
    def _block(self) -> Any:
        from tinygrad import Device, dtypes
        from tinygrad.device import Buffer

        size = self._file.seek(0, os.SEEK_END) - self._file.seek(self._data_start)
        block = Buffer(self._device or Device.DEFAULT, size, dtypes.uint8).allocate()
        for offset in range(0, size, _COPY_BYTES):
            data = memoryview(bytearray(self._file.read(_COPY_BYTES)))
            source = Buffer("PYTHON", len(data), dtypes.uint8, opaque=data)
            block.view(len(data), dtypes.uint8, offset).allocate().copy_from(source)
        return block

    def ready_to_run(self) -> Any:
        value = self.load()
        for _, captured in captured_jits(value):
            _compile_absent_binaries(captured)
        return value

    def fixed_identities(self) -> list[str]:
        return self._renumbering.fixed_identities() if self._renumbering else []


class SeparatingLoader(Loader):
    """Gives each buffer of a block its own memory, so that one can be freed without the others."""

    def persistent_load(self, pid: Any) -> Any:
        view = super().persistent_load(pid).allocate()
        return type(view)(view.device, view.size, view.dtype).allocate().copy_from(view)


class DevicelessLoader(Loader):
    """Makes every object on this tinygrad, but gives no buffer memory and no kernel to a driver."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module.startswith("tinygrad.") and name == "Buffer":
            return lambda device, size, dtype, *_: found(device, size, dtype)
        if module.startswith("tinygrad.") and name == "CompiledRunner":  # before 0.13
            return functools.partial(_runner_without_driver, found)
        return found

    def persistent_load(self, pid: Any) -> Any:
        from tinygrad import Device
        from tinygrad.device import Buffer

        return Buffer(self._device or Device.DEFAULT, *pid[:2])

    def load(self) -> Any:
        from tinygrad import Context

        with Context(ALLOW_DEVICE_USAGE=0):
            return super().load()


def _runner_without_driver(runner_class: Any, program: Any, *_: Any) -> Any:
    runner = runner_class.__new__(runner_class)
    runner.p = program
    return runner


def _out_of_band(file: BinaryIO, data_start: int) -> Iterator[pickle.PickleBuffer]:
    """Not a method: the cycle would keep the file's bytes alive in a daemon, which turns the collector off."""
    for start, size in pickles.buffer_spans(file, data_start):
        file.seek(start)
        file.readinto(buffer := bytearray(size))  # type: ignore[attr-defined]
        yield pickle.PickleBuffer(buffer)


def captured_jits(value: Any, name: str = "", within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each JIT in a pickle, by its place: compile_modeld saves a dict of them."""
    if getattr(value, "captured", None) is not None:
        yield name, value.captured
    elif isinstance(value, dict | list | tuple) and id(value) not in within:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from captured_jits(item, f"{name}[{key!r}]", (*within, id(value)))


def _compile_absent_binaries(captured: Any) -> None:
    """A retargetable JIT is saved without the binaries of its CPU programs."""
    if not hasattr(captured, "_linear"):
        return
    graph = captured._linear.toposort(gate=lambda uop: not (uop.op.name == "PROGRAM" and _has_binary(uop)))
    if any(uop.op.name == "PROGRAM" for uop in graph):
        from tinygrad.engine.realize import lower_and_compile

        captured._linear = lower_and_compile(captured._linear)


def _has_binary(program: Any) -> bool:
    return bool(program.src[-1].op.name == "BINARY")
