"""Runs CPU kernels in their order, and the parts of each on several cores.

The threads meet in C. In Python each would sleep between two kernels, and can take as long to wake as a kernel runs.
"""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from prebuilt.errors import PrebuiltError
from prebuilt.worker import cores, native


class Kernel(NamedTuple):
    function: Any  # of ctypes
    parts: list[tuple[ctypes.c_uint64, ...]]  # the arguments of each


# These two are laid out as in kernel_queue.c.
class _Part(ctypes.Structure):
    _fields_ = (("after", ctypes.c_uint64), ("function", ctypes.c_void_p), ("arguments", ctypes.c_uint64 * 64))


class _Queue(ctypes.Structure):
    _fields_ = (
        ("parts", ctypes.POINTER(_Part)),
        ("count", ctypes.c_uint64),
        ("usleep", ctypes.c_void_p),
        ("begun", ctypes.c_uint64),
        ("ended", ctypes.c_uint64),
    )


def run(kernels: Sequence[Kernel]) -> None:
    threads = cores.allowed(max(len(kernel.parts) for kernel in kernels))
    if threads > 1 and (work := _work()):
        cores.run([functools.partial(work, ctypes.byref(_queue_of(kernels)))] * threads)
        return
    for function, parts in kernels:
        for arguments in parts:
            function(*arguments)


def _queue_of(kernels: Sequence[Kernel]) -> _Queue:
    parts: list[_Part] = []
    for kernel in kernels:
        after, address = len(parts), ctypes.cast(kernel.function, ctypes.c_void_p)
        parts += [_Part(after, address, arguments) for arguments in kernel.parts]
    return _Queue((_Part * len(parts))(*parts), len(parts), native.library_function("usleep"))


@functools.cache
def _work() -> native.Function | None:
    """None where it cannot be built, as when a script has pointed CC elsewhere. That only costs time."""
    source = Path(__file__).with_suffix(".c").read_text()
    try:
        return native.function_of(source)
    except (PrebuiltError, OSError):
        return None
