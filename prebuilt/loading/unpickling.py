"""Loads a pickle in any container, with buffers of its own. This runs the pickle's code."""

import contextlib
import functools
import io
import os
import pickle
from collections.abc import Iterator
from typing import Any, BinaryIO

from prebuilt.internals import buffers, relying
from prebuilt.internals.buffer_numbers import Renumbering, has_numbers
from prebuilt.storage import pickles

_COPY_BYTES = 4 << 20


class Loader(pickle.Unpickler):
    """If the container stores its weights as one block, that goes on `device`, or else on tinygrad's default."""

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
        if not has_numbers(name, found):
            return found
        self._renumbering = self._renumbering or Renumbering(found)
        return self._renumbering

    def persistent_load(self, pid: Any) -> Any:
        size = pid[0] * pid[1].itemsize if len(pid) == 3 else pid[0]
        if self._data_start + pid[-1] + size > self._file.seek(0, os.SEEK_END):
            raise pickles.BrokenPickle("it is cut short: a buffer ends beyond its block")
        return buffers.in_block(self._block, pid)

    @property
    def _block_device(self) -> str:
        from tinygrad import Device

        return self._device or Device.DEFAULT

    @functools.cached_property
    def _block(self) -> Any:
        size = self._file.seek(0, os.SEEK_END) - self._file.seek(self._data_start)
        block = buffers.allocated(self._block_device, size)
        for offset in range(0, size, _COPY_BYTES):
            buffers.write(block, bytearray(self._file.read(_COPY_BYTES)), offset)
        return block

    def fixed_identities(self) -> list[str]:
        return self._renumbering.fixed_identities() if self._renumbering else []


class SeparatingLoader(Loader):
    """Gives each buffer of a block its own memory, so that one can be freed without the others."""

    def persistent_load(self, pid: Any) -> Any:
        return buffers.separate_copy(super().persistent_load(pid))


class DevicelessLoader(Loader):
    """Builds every object on this tinygrad, but allocates no buffers and gives no kernel to a driver."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return buffers.deviceless(name, found) if module.startswith("tinygrad.") else found

    def persistent_load(self, pid: Any) -> Any:
        return buffers.without_memory(self._block_device, pid)

    def load(self) -> Any:
        from tinygrad import Context

        with contextlib.ExitStack() as stack:
            with relying():
                stack.enter_context(Context(ALLOW_DEVICE_USAGE=0))
            return super().load()


def _out_of_band(file: BinaryIO, data_start: int) -> Iterator[pickle.PickleBuffer]:
    """Yield the out-of-band buffers.

    As a method this would form a reference cycle, and the daemons disable the garbage collector.
    """
    for start, size in pickles.buffer_spans(file, data_start):
        file.seek(start)
        file.readinto(buffer := bytearray(size))  # type: ignore[attr-defined]
        yield pickle.PickleBuffer(buffer)
