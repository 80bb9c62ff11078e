"""Unpickles with a harmless dummy in place of every class and function, so nothing is imported or run."""

import pickle
from typing import Any, BinaryIO


class Inert:
    """The dummy: it keeps its constructor's arguments, and does nothing."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: Any) -> "Inert":
        return Inert()

    def _ignore(self, *_: Any) -> None:
        """Accept and drop the items that pickle adds to a subclass of list, dict or set."""

    __setitem__ = append = extend = add = _ignore


class _BlockMeasurer(pickle.Unpickler):
    length = 0

    def find_class(self, module: str, name: str) -> Any:
        return Inert

    def persistent_load(self, pid: Any) -> Inert:
        size, *dtype, offset = pid
        if type(size) is not int or type(offset) is not int or len(dtype) > 1:
            raise TypeError("a size or an offset is no number")
        bits = int(dtype[0].arguments[1]) if dtype else 8  # tinygrad saves a DType as its priority, then its bits
        self.length = max(self.length, offset + size * -(-bits // 8))
        return Inert()


def block_length(opcodes: BinaryIO) -> int:
    """The length of the data block that the pickle's persistent ids point into."""
    measurer = _BlockMeasurer(opcodes)
    measurer.load()
    return measurer.length
