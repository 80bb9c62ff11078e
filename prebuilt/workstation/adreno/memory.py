"""The memory that the GPU can reach. Its addresses are this process's own."""

import bisect
import ctypes
import functools
import mmap

from prebuilt.errors import PrebuiltError


class Memory:
    def __init__(self) -> None:
        self._owned: dict[int, mmap.mmap] = {}
        self._mapped: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        # The extra page keeps an overrun from landing, unnoticed, in the next buffer.
        block = mmap.mmap(-1, size + mmap.PAGESIZE, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        self._owned[address] = block
        return self.map(address, size)

    def map(self, address: int, size: int) -> int:
        bisect.insort(self._mapped, (address, size))
        vars(self).pop("spans", None)
        return address

    def release(self, address: int) -> None:
        del self._mapped[bisect.bisect_left(self._mapped, (address, 0))]
        self._owned.pop(address, None)
        vars(self).pop("spans", None)

    @functools.cached_property
    def spans(self) -> "ctypes.Array[ctypes.c_uint64]":
        """The mapped ranges as a sorted array of start, size, start, size. Overlapping ranges are merged."""
        found: list[int] = []
        for start, size in self._mapped:
            if found and start < found[-2] + found[-1]:
                found[-1] = max(found[-1], start + size - found[-2])
            else:
                found += start, size
        return (ctypes.c_uint64 * len(found))(*found)

    def room(self, address: int) -> int:
        """How many bytes are mapped from this address on."""
        spans = self.spans
        after = bisect.bisect_right(range(0, len(spans), 2), address, key=spans.__getitem__)
        return max(0, spans[2 * after - 2] + spans[2 * after - 1] - address) if after else 0

    def require(self, address: int, size: int, what: str) -> None:
        if size > self.room(address):
            raise PrebuiltError(f"its {what} lies outside every mapped buffer")

    def read(self, address: int, size: int, what: str) -> bytes:
        self.require(address, size, what)
        return ctypes.string_at(address, size)
