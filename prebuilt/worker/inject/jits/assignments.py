"""Distinguishes new weights, which a script may assign after a capture, from damage to the old ones.

Either way the saved JIT equals its plain function. The only sign of damage is that values were zeroed.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from tinygrad import Tensor

from prebuilt.internals import tensors
from prebuilt.internals.patching import Patches
from prebuilt.jobs.tasks.misfits import Check
from prebuilt.worker.check import calls
from prebuilt.worker.doing_without import if_it_fits


class Assignments:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[weakref.ref[Any], int]] = {}  # by id, with the zeros that it had

    def watch(self, patches: Patches, counts_now: Callable[[], bool]) -> None:
        def observed(assign: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            is_known = id(tensor) in self._seen and self._seen[id(tensor)][0]() is tensor
            if counts_now() and not is_known and (zeros := _zeros(tensor)) is not None:
                self._seen[id(tensor)] = weakref.ref(tensor), zeros
            return assign(tensor, *args, **kwargs)

        patches.wrap(Tensor, "assign", observed)

    def are_new_weights(self) -> bool:
        alive = [(tensor, before) for reference, before in self._seen.values() if (tensor := reference()) is not None]
        return bool(alive) and all((_zeros(tensor) or 0) <= before for tensor, before in alive)


def _zeros(tensor: Any) -> int | None:
    is_in_memory = isinstance(tensor.device, str) and not tensor.device.startswith("DISK")
    with if_it_fits(Check.CAPTURE):
        if is_in_memory and (dtype := calls.numpy_name(tensor.dtype)) and (data := tensors.contents(tensor)):
            return int(np.count_nonzero(np.frombuffer(data, dtype) == 0))
    return None
