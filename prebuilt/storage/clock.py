"""Reading the times of files, on a machine whose clock does not only go forward.

A comma device boots with its clock months behind, at about the same date each time, and may set it at any moment.
So a file's time can lie in the future, and a later time does not mean a later change.
"""

import os
import time
from collections.abc import Callable

TICK_NS = 2_000_000_000  # the coarsest that a file system counts in


def by_age(nanoseconds: int) -> tuple[bool, int]:
    """A key that sorts times, oldest first. One in the future is from before the clock was put back."""
    return nanoseconds <= time.time_ns() + TICK_NS, nanoseconds


class Period:
    """It begins now. Its times are read from `folder`'s file system, which may have a clock of its own."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder, self._began = folder, time.monotonic_ns()
        self._first = self._file_time()

    def _file_time(self) -> int:
        os.utime(self._folder)
        return os.stat(self._folder).st_ctime_ns

    def end(self) -> Callable[[int], bool]:
        """Returns the test of whether a file's time falls in the period."""
        first, last = self._first, self._file_time()
        longest = time.monotonic_ns() - self._began + TICK_NS
        if 0 <= last - first <= longest:
            return lambda changed: first <= changed <= last
        # The clock was set meanwhile, and never showed the times between these two stretches.
        return lambda changed: first <= changed <= first + longest or last - longest <= changed <= last
