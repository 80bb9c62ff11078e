"""The one place that runs a long child process. The child never outlives this one."""

import os
import select
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import IO

# The shell keeps its stdin, a pipe from us, for a watcher. When we close it, or die in any way at all,
# the watcher writes the file named in $0, and kills the whole process group. It is no child of the command,
# which may wait for all of its own.
_WATCHED = 'exec 3<&0; ( (read -r _ <&3; true >"$0"; kill -9 0) >/dev/null 2>&1 & ); exec "$@" 3<&- </dev/null'


def run(
    command: Sequence[str],
    cwd: str,
    variables: Mapping[str, str],
    on_line: Callable[[bytes], None],
    tick: Callable[[], None],
    ended: str = os.devnull,
) -> int:
    """The exit status, negative for a signal. `tick` is called while it runs, and may raise to end it."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHED, ended, *command],
        cwd=cwd,
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as child:
        assert child.stdin and child.stdout
        try:
            follow(child, child.stdout, on_line, tick)
            while child.poll() is None:
                tick()
                select.select([], [], [], 0.005)
        finally:
            child.stdin.close()
            child.wait()
    return child.returncode


def follow(
    child: subprocess.Popen[bytes],
    output: IO[bytes],
    on_line: Callable[[bytes], None],
    tick: Callable[[], None],
) -> None:
    """Until the output ends, or the child does: something that it left behind may hold the pipe open."""
    pending = b""
    while True:
        tick()
        ended = child.poll() is not None
        if select.select([output], [], [], 0 if ended else 0.05)[0]:
            if not (data := os.read(output.fileno(), 1 << 16)):
                break
            *lines, pending = (pending + data).replace(b"\r", b"\n").split(b"\n")
            for line in lines:
                on_line(line)
        elif ended:
            break
    if pending:
        on_line(pending)
