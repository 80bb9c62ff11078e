"""A device's memory, without a tensor around it."""

import inspect
from typing import Any

from prebuilt import internals
from prebuilt.internals import relying


def _extent(size: int) -> tuple[Any, ...]:
    """The size arguments of Buffer() for this many bytes. Some tinygrads also need a dtype."""
    from tinygrad import dtypes

    has_type = "dtype" in inspect.signature(internals.require("Buffer")).parameters
    return (size, dtypes.uint8) if has_type else (size,)


@relying()
def allocated(device: str, size: int) -> Any:
    return internals.require("Buffer")(device, *_extent(size)).allocate()


@relying()
def write(buffer: Any, data: bytearray | memoryview, offset: int = 0) -> None:
    if len(data) != buffer.nbytes:
        buffer = buffer.view(*_extent(len(data)), offset)
    try:
        buffer.ensure_allocated().allocator._copyin(buffer._buf, memoryview(data))
    except (AttributeError, NotImplementedError):  # _copyin needs no schedule, but some allocators lack it
        buffer.copy_from(type(buffer)("PYTHON", *_extent(len(data)), opaque=memoryview(data)))


@relying()
def fill(buffer: Any, byte: int) -> None:
    write(buffer, bytearray([byte]) * buffer.nbytes)


@relying()
def read(buffer: Any) -> bytearray:
    data = bytearray(buffer.nbytes)
    try:
        if data:
            buffer.ensure_allocated().allocator._copyout(memoryview(data), buffer._buf)
    except (AttributeError, NotImplementedError):
        data[:] = buffer.as_memoryview()
    return data


@relying()
def in_block(block: Any, name: tuple[Any, ...]) -> Any:
    """The buffer that a pickle names by (size, dtype, offset) or by (bytes, offset)."""
    return block.view(*name) if len(name) == 3 else block.view(*_extent(name[0]), name[1])


@relying()
def separate_copy(view: Any) -> Any:
    extent = (view.size, view.dtype) if hasattr(view, "dtype") else (view.nbytes,)
    return type(view)(view.device, *extent).allocate().copy_from(view.allocate())


@relying()
def without_memory(device: str, name: tuple[Any, ...]) -> Any:
    """The buffer that `in_block` would return, but with no memory."""
    return internals.require("Buffer")(device, *(name[:2] if len(name) == 3 else _extent(name[0])))


def deviceless(name: str, found: Any) -> Any:
    """A replacement for one of tinygrad's classes that can be unpickled without opening a device."""

    def runner(program: Any, *_: Any) -> Any:
        made = found.__new__(found)
        made.p = program
        return made

    if name == "Buffer":
        return lambda device, *rest: found(device, *rest[: len(_extent(0))])
    return runner if name == "CompiledRunner" else found
