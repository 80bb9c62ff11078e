"""Has each pickle of a compile renumber its buffers as it loads. buffer_numbers.py says why."""

import itertools
import operator
import pickle
import sys
from collections.abc import Callable
from typing import Any

from prebuilt import internals
from prebuilt.errors import Misfit
from prebuilt.internals import relying
from prebuilt.internals.buffer_numbers import BITS, number_of, width, with_number
from prebuilt.internals.marks import Marks
from prebuilt.internals.patching import Patches


class _Call:
    """An object that is pickled as a function call, which runs when it is loaded."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self.call


def install(saver: Callable[[], str] | None) -> None:
    """Call it once tinygrad is imported. It patches nothing unless a trial pickle loads with a new number.

    `saver` names this process among all whose pickles it may load. Without one, no buffer is marked.
    """
    patches = Patches()
    try:
        with relying((Exception,)):
            uop_class = internals.require("UOp")
            with Patches() as trial:
                _renumber_when_loaded(uop_class, trial, None)
                _try_out(uop_class)
            _renumber_when_loaded(uop_class, patches, saver)
    except Misfit:
        patches.restore()
        raise


def _try_out(uop_class: Any) -> None:
    from tinygrad import Tensor

    first = next(uop_class.unique_num)
    try:
        buffer = Tensor.empty(1, device="PYTHON").uop.base
        _ = buffer.buffer
        assert number_of(pickle.loads(pickle.dumps(buffer))) != number_of(buffer)
    finally:
        # Reset the counter, so that our trial does not change the script's numbers.
        uop_class.unique_num = itertools.count(first)


def _renumber_when_loaded(uop_class: Any, patches: Patches, saver: Callable[[], str] | None) -> None:
    ops, reduce = sys.modules[uop_class.__module__], uop_class.__reduce__
    next_ticket = _Call(operator.add, _Call(next, _Call(getattr, uop_class, "unique_num")), 1)
    new_ticket = _Call(getattr, uop_class, "load_ticket", next_ticket)
    marks = Marks(saver, getattr(ops, "buffers", {}), patches) if saver else None
    loaders_marks = _Call(getattr, uop_class, "saved_here", None)

    def ticket_for(uop: Any) -> _Call:
        return _Call(getattr, loaders_marks, marks.of(uop), new_ticket) if marks else new_ticket

    def renumbered(uop: Any, ticket: _Call) -> _Call:
        def when_loaded(number: int) -> _Call:
            return _Call(operator.add, number, _Call(operator.lshift, ticket, width(number)))

        return _Call(uop_class, *with_number(reduce(uop)[1], when_loaded))

    def __reduce__(uop: Any) -> Any:
        if (number := number_of(uop)) is None:
            return reduce(uop)
        # A buffer with no memory is only a placeholder in a cached schedule, unless it came from another pickle.
        if uop not in getattr(ops, "buffers", (uop,)) and width(number) == BITS:
            return reduce(uop)
        if hasattr(uop.arg, "slot"):
            return renumbered(uop, ticket_for(uop)).call
        sources = (renumbered(uop.src[0], ticket_for(uop)), *uop.src[1:])
        return uop_class, tuple(sources if each is uop.src else each for each in reduce(uop)[1])

    patches.set(uop_class, "saved_here", marks and marks.known)
    patches.set(uop_class, "__reduce__", __reduce__)
    # `copy` would otherwise use our __reduce__, without making its calls.
    patches.set(uop_class, "__copy__", lambda uop: uop)
