"""Keeps the buffers of one pickle apart from those of another, and from the program's own.

tinygrad knows a buffer by its size, type, device and a number, and counts those from 0 in every process.
An equal buffer that is loaded later *becomes* the earlier one, with the earlier one's data.

So each load takes a ticket from the loading process's counter, and puts it above the bits of every number.
A pickle that we compile does that sum itself, in plain `pickle.load`. Starting each compile's counter
somewhere else was rejected: no start can tell apart two pickles of one process, or one pickle loaded twice.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

from prebuilt.internals import find, relying

BITS = 32  # enough for any number that the counter has given
TICKET = b"load_ticket"  # in a pickle that renumbers its own buffers
_MORE_THAN_A_COMPILE_USES = 1 << 20


class Renumbering:
    """Replaces the class UOp during one load, to give any pickle's buffers a ticket."""

    def __init__(self, uop_class: Any) -> None:
        self._make, self.unique_num = uop_class, uop_class.unique_num
        self._ticket: int = next(self.unique_num) + 1
        self._has_own_ticket = False
        self._saved_numbers: dict[int, int] = {}
        self._buffers: list[Any] = []

    @property
    def load_ticket(self) -> int:
        """Our pickles read this to offset their buffer numbers. It is 0, because this loader adds the offset itself."""
        self._has_own_ticket = True
        return 0

    def __call__(self, *arguments: Any) -> Any:
        try:
            if not _is_numbered(arguments[0]):
                return self._make(*arguments)
            uop = self._make(*with_number(arguments, self._renumbered))
            if number_of(uop) is not None:
                self._buffers.append(uop)
        except (AttributeError, TypeError):  # this tinygrad identifies buffers in another way
            return self._make(*arguments)
        return uop

    def _renumbered(self, saved: int) -> int:
        number = saved + (self._ticket << width(saved))
        self._saved_numbers[number] = saved
        return number

    @relying()
    def fixed_identities(self) -> list[str]:
        """The identities that plain `pickle.load` would give the buffers. Two pickles must have none in common."""
        if self._has_own_ticket:
            return []
        numbered = ((uop, number_of(uop) or 0) for uop in self._buffers)
        return [f"{self._saved_numbers[number]} {uop.shape} {uop.dtype} {uop.device}" for uop, number in numbered]


def has_numbers(name: str, found: Any) -> bool:
    """Whether a class that a pickle names is the one for `Renumbering` to replace."""
    return name == "UOp" and hasattr(found, "unique_num")


def skip_those_of_pickles() -> None:
    """Advance tinygrad's counter after loading a pickle that is not ours, so no new tensor reuses its numbers."""
    collections.deque(itertools.islice(getattr(find("UOp"), "unique_num", ()), _MORE_THAN_A_COMPILE_USES), maxlen=0)


@functools.cache
def _is_numbered(op: Any) -> bool:
    return op.name in ("BUFFER", "UNIQUE")


def width(number: int) -> int:
    return BITS * (number.bit_length() // BITS + 1)


def number_of(uop: Any) -> int | None:
    """The number of a device's buffer: its argument's slot or its UNIQUE source, depending on the tinygrad."""
    if not _is_numbered(uop.op):
        return None
    if _is_on_device(uop.arg):
        return int(uop.arg.slot)
    return int(uop.src[0].arg) if uop.src and uop.src[0].op.name == "UNIQUE" else None


def _is_on_device(argument: Any) -> bool:
    """Whether it describes a device's buffer. A kernel's registers and local memory have slots too, but no device."""
    return hasattr(argument, "slot") and argument.device is not None


def with_number(arguments: tuple[Any, ...], change: Callable[[int], Any]) -> tuple[Any, ...]:
    """The arguments of UOp(), whose order varies between versions, with the number among them changed."""
    if arguments[0].name == "UNIQUE":
        return tuple(change(each) if type(each) is int else each for each in arguments)
    return tuple(
        dataclasses.replace(each, slot=change(each.slot)) if _is_on_device(each) else each for each in arguments
    )
