"""Follows a pickle's opcodes with a dummy in place of everything that they name, so nothing is imported or run."""

import pickle
from typing import Any, BinaryIO


class _Dummy:
    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __call__(self, *_: Any) -> "_Dummy":
        return _Dummy()

    def _ignore(self, *_: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


class _BlockMeasurer(pickle.Unpickler):
    length = 0

    def find_class(self, module: str, name: str) -> Any:
        return _Dummy

    def persistent_load(self, pid: Any) -> _Dummy:
        size, dtype, offset = pid
        if type(size) is not int or type(offset) is not int:
            raise TypeError("a size or an offset is no number")
        bits = int(dtype.arguments[1])  # tinygrad saves a DType as its priority, its bits, then its names
        self.length = max(self.length, offset + size * -(-bits // 8))
        return _Dummy()


def block_length(opcodes: BinaryIO) -> int:
    """Where the last of the buffers that are named by persistent ids ends."""
    measurer = _BlockMeasurer(opcodes)
    measurer.load()
    return measurer.length
