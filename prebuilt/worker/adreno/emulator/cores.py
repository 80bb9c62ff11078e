"""Shares the work groups of a launch among cores. Groups know nothing of each other, as on the GPU."""

import functools
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from prebuilt.worker.lowering import workers
from prebuilt.worker.settings import SETTINGS

_MOST = 4  # each converts the textures for itself


def share(groups: int, run: Callable[[range], None], is_long: bool) -> None:
    """The error that is raised is the first group's, as on one core."""
    count = min(groups, workers.cores(), SETTINGS.jobs or _MOST, _MOST) if is_long else 1
    bounds = [groups * part // count for part in range(count + 1)] if count else [0, 0]
    own, *others = itertools.starmap(range, itertools.pairwise(bounds))
    try:
        running = [_pool(os.getpid()).submit(run, part) for part in others]
    except RuntimeError:  # Python is exiting, which is when a script's plain functions are run
        own, running = range(groups), []
    try:
        run(own)
    finally:
        wait(running)
    for each in running:
        each.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A fork has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST - 1)
