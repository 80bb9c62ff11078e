"""Reading the times of files, on a machine whose clock does not only go forward.

A comma device boots with its clock months behind, at about the same date each time, and may set it at any moment.
So a file's time can lie in the future, and a later time does not mean a later change.
"""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

TICK_NS = 2_000_000_000  # the coarsest resolution of a file system's timestamps


def by_age(nanoseconds: int) -> tuple[bool, int]:
    """A sort key, oldest first. A time in the future counts as old, since it dates from before the clock went back."""
    return nanoseconds <= time.time_ns() + TICK_NS, nanoseconds


def file_time(folder: str | os.PathLike[str]) -> int:
    """The present time by the folder's file system, whose clock may differ from ours."""
    os.utime(folder)
    return os.stat(folder).st_ctime_ns


class Period(NamedTuple):
    """A span of time that is still running."""

    first: int = 0  # the time that the clock showed at its start
    monotonic_start: int = 0

    def until(self, now: int) -> Callable[[int], bool]:
        """A function that says whether a file's time falls between the period's start and now."""
        first, longest = self.first, time.monotonic_ns() - self.monotonic_start + TICK_NS
        if 0 <= now - first <= longest:
            return lambda changed: first <= changed <= now
        # The clock jumped during the period. Accept times near its start or its end, but not those that were skipped.
        return lambda changed: first <= changed <= first + longest or now - longest <= changed <= now


def start_period(folder: str | os.PathLike[str]) -> Period:
    return Period(file_time(folder), time.monotonic_ns())
