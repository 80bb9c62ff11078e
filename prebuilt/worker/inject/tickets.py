"""Has each pickle of a compile renumber its buffers as it loads. prebuilt.loading.buffer_numbers says why."""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

from prebuilt.loading.buffer_numbers import BITS, number_of, width, with_number
from prebuilt.worker.inject import hooks


class _Call:
    """Is pickled as a call, which the loader makes."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self.call


def install() -> None:
    hooks.after_import("tinygrad.uop.ops", _renumber_when_loaded)


def _renumber_when_loaded(ops: ModuleType) -> None:
    uop_class, reduce = ops.UOp, ops.UOp.__reduce__
    next_ticket = _Call(operator.add, _Call(next, _Call(getattr, uop_class, "unique_num")), 1)
    ticket = _Call(getattr, uop_class, "load_ticket", next_ticket)

    def when_loaded(number: int) -> _Call:
        return _Call(operator.add, number, _Call(operator.lshift, ticket, width(number)))

    def renumbered(uop: Any) -> _Call:
        return _Call(uop_class, *with_number(reduce(uop)[1], when_loaded))

    def __reduce__(uop: Any) -> Any:
        if (number := number_of(uop)) is None:
            return reduce(uop)
        # One without memory is a blank in a cached schedule, unless it came from another pickle.
        if uop not in getattr(ops, "buffers", (uop,)) and width(number) == BITS:
            return reduce(uop)
        # Scripts pass their JITs through pickle, and count on them to share their weights still.
        uop_class.load_ticket = 0
        if hasattr(uop.arg, "slot"):
            return renumbered(uop).call
        sources = (renumbered(uop.src[0]), *uop.src[1:])
        return uop_class, tuple(sources if each is uop.src else each for each in reduce(uop)[1])

    uop_class.__reduce__ = __reduce__
    uop_class.__copy__ = lambda uop: uop  # as before: `copy` would not make the calls
