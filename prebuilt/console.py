"""Prints a build's progress and warnings. Any number of threads may use it."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TextIO

from prebuilt.errors import PrebuiltError

_HEARTBEAT_SECONDS = 15


class Interrupted(PrebuiltError):
    pass


class Console:
    """A terminal gets one status line for all running jobs. Anything else gets plain lines."""

    def __init__(self, quiet: bool = False, stream: TextIO | None = None) -> None:
        self.quiet, self.stream = quiet, stream or sys.stdout
        self._lock = threading.RLock()
        self._terminal = self.stream.isatty() and os.environ.get("TERM") != "dumb"
        self._phases: dict[str, str] = {}
        self._started: dict[str, float] = {}
        self._printed: dict[str, float] = {}
        self._told: set[str] = set()

    def say(self, text: str) -> None:
        if not self.quiet:
            self._write(self.stream, text)

    def warn(self, text: str) -> None:
        self._write(sys.stderr, text)

    def advise(self, text: str) -> None:
        """Print advice after a warning, but only once in a run."""
        self._once(self.warn, text)

    def say_once(self, text: str) -> None:
        self._once(self.say, text)

    def _once(self, tell: Callable[[str], None], text: str) -> None:
        with self._lock:
            if text not in self._told:
                self._told.add(text)
                tell(text)

    def _write(self, stream: TextIO, text: str) -> None:
        with self._lock:
            self._status("")
            stream.write("".join(f"prebuilt: {line}\n" for line in text.splitlines()))
            stream.flush()

    def phase(self, name: str, text: str) -> None:
        """Set a job's status.

        Text that starts with a colon is progress within the current phase, which a log shows only now and then.
        """
        with self._lock:
            current = self._phases.get(name, "").partition(":")[0]
            is_new = not text.startswith(":") and text != current
            self._phases[name] = current + text if text.startswith(":") else text
            self._started.setdefault(name, time.monotonic())
            if is_new:
                self._printed[name] = time.monotonic() - _HEARTBEAT_SECONDS
            self.tick()

    def log(self, line: bytes) -> None:
        """Receives each line of a child's output. A local build ignores it, since the log file already has it."""

    def finished(self, name: str) -> None:
        with self._lock:
            self._status("")
            self._phases.pop(name, None)
            self._started.pop(name, None)

    def tick(self) -> None:
        """Refresh the status, and raise if the user has asked to stop. Call it often while waiting."""
        if self.interrupted():
            raise Interrupted("interrupted")
        with self._lock:
            now = time.monotonic()
            lines = {n: f"{n}: {text} ({now - self._started[n]:.0f} s)" for n, text in self._phases.items()}
            if self._terminal:
                self._status(" | ".join(lines.values()))
                return
            for name, line in lines.items():
                if now - self._printed.setdefault(name, now) >= _HEARTBEAT_SECONDS:
                    self._printed[name] = now
                    self.say(line)

    def pause(self) -> None:
        self.tick()
        time.sleep(0.05)

    def interrupted(self) -> bool:
        return False  # Ctrl-C raises KeyboardInterrupt, except under SCons

    def _status(self, text: str) -> None:
        if self._terminal and self._phases and not self.quiet:
            width = os.get_terminal_size(self.stream.fileno()).columns or 80
            self.stream.write(f"\x1b[K{text[: width - 1]}\r")
            self.stream.flush()
