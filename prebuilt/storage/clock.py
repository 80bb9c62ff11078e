"""Reading the times of files, on a machine whose clock does not only go forward.

A comma device boots with its clock months behind, at about the same date each time, and may set it at any moment.
So a file's time can lie in the future, and a later time does not mean a later change.
"""

import os
import time
from collections.abc import Callable

TICK_NS = 2_000_000_000  # the coarsest resolution of a file system's timestamps


def by_age(nanoseconds: int) -> tuple[bool, int]:
    """A sort key, oldest first. A time in the future counts as old, since it dates from before the clock went back."""
    return nanoseconds <= time.time_ns() + TICK_NS, nanoseconds


class Period:
    """A span of time that starts now. It reads the time from `folder`'s file system, whose clock may differ."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder, self._began = folder, time.monotonic_ns()
        self._first = self._file_time()

    def _file_time(self) -> int:
        os.utime(self._folder)
        return os.stat(self._folder).st_ctime_ns

    def end(self) -> Callable[[int], bool]:
        """End the period, and return a function that says whether a file's time falls in it."""
        first, last = self._first, self._file_time()
        longest = time.monotonic_ns() - self._began + TICK_NS
        if 0 <= last - first <= longest:
            return lambda changed: first <= changed <= last
        # The clock jumped during the period. Accept times near its start or its end, but not those that were skipped.
        return lambda changed: first <= changed <= first + longest or last - longest <= changed <= last
