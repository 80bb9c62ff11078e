"""The Dask task that joins the agent to two queues. Sent as text, because the workers have nothing of ours installed.

If its worker dies, Dask runs it elsewhere, and it announces a new attempt.
"""

import contextlib
import subprocess
import sys
import threading
import uuid

from distributed import Queue, get_client


def relay(name: str, boot: str, patience: float) -> None:
    client, attempt = get_client(), uuid.uuid4().hex
    down, up = (Queue(attempt + way, client, maxsize=8) for way in ("down", "up"))
    pipe = subprocess.PIPE
    process = subprocess.Popen([sys.executable, "-c", boot], stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)

    def feed() -> None:
        assert process.stdin
        with contextlib.suppress(Exception), process.stdin:
            while data := down.get(timeout=patience):
                process.stdin.write(data)
                process.stdin.flush()

    threading.Thread(target=feed, daemon=True).start()
    Queue(name, client).put(attempt)
    assert process.stdout
    with process.stdout:
        while data := process.stdout.read1(1 << 20):  # type: ignore[attr-defined]
            up.put(data, timeout=patience)
    process.wait()
    with contextlib.suppress(Exception):
        up.put(b"", timeout=1)
