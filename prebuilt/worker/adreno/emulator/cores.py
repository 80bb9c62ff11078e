"""Shares the work groups of a launch among cores. Groups know nothing of each other, as on the GPU."""

import itertools
import threading
from collections.abc import Callable

from prebuilt.worker.lowering import workers
from prebuilt.worker.settings import SETTINGS

MOST = 4  # each converts the textures for itself


def divide(groups: int, is_long: bool) -> list[range]:
    count = min(workers.cores(), SETTINGS.jobs or MOST, MOST) if is_long else 1
    bounds = (groups * part // count for part in range(count + 1))
    return [range(start, stop) for start, stop in itertools.pairwise(bounds) if start < stop]


def run(calls: list[Callable[[], None]]) -> None:
    """Each is of native code, which lets the others run."""
    started = []
    for call in calls[1:]:
        try:
            (thread := threading.Thread(target=call)).start()
            started.append(thread)
        except RuntimeError:  # Python is exiting, which is when a script's plain functions are run
            call()
    for call in calls[:1]:
        call()
    for thread in started:
        thread.join()
