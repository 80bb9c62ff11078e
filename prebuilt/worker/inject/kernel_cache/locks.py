"""The locks by which the compiles on one machine share work and cores."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

_LONGEST_WAIT_SECONDS = 120


class Locks:
    """Numbered locks, as bytes of one empty file. They are not inherited, and end with their process."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None

    def take(self, number: int) -> bool:
        """Take a lock; False if another process has it.

        If the disk has no locks, succeed anyway, which only risks repeated work.
        """
        try:
            if self._descriptor is None:
                os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
                self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError:
            return True
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except OSError as error:
            return not isinstance(error, BlockingIOError | PermissionError)
        return True

    def release(self, number: int) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, number)

    @contextlib.contextmanager
    def making(self, key: str, wait: bool) -> Iterator[bool]:
        """Yield whether to make this entry. With `wait` that is True in the end, even if the other process has hung."""
        number, deadline = int(key[:15], 16), time.monotonic() + _LONGEST_WAIT_SECONDS
        while not (taken := self.take(number)) and wait and time.monotonic() < deadline:
            time.sleep(0.01)
        try:
            yield taken or wait
        finally:
            self.release(number)
