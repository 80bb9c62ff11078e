"""Sent as text to the far side's Python, where nothing of ours is installed. Standard library only.

It speaks on stdin and stdout. Each way, a message is a marked line of JSON, then `size` raw bytes:

    -> job: its files by digest      <- missing: the digests that this side lacks
    -> one blob for each             <- say, phase ...; a file for each output; result or error

The near side also sends a heartbeat. When that stops or the stream ends, the job is ended.
"""

import contextlib
import fcntl
import hashlib
import importlib
import json
import os
import queue
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import IO, Any

Message = dict[str, Any]
MARK = b"\x1eprebuilt "
HEARTBEAT_SECONDS, SILENCE_SECONDS = 2, 30
# What the far Python is started with: it reads a length, then this file.
BOOT = "import sys; s = sys.stdin.buffer; exec(s.read(int(s.readline())))"


def encode(message: Message) -> bytes:
    return MARK + json.dumps(message).encode() + b"\n"


def copy(read: Callable[[int], bytes], size: int, destination: str) -> str:
    """Returns the SHA-256 of what it copied."""
    hasher = hashlib.sha256()
    os.makedirs(os.path.dirname(destination), exist_ok=True)
    with open(destination, "wb") as file:
        while size and (block := read(min(size, 1 << 18))):
            file.write(block)
            hasher.update(block)
            size -= len(block)
    return hasher.hexdigest()


class Link:
    def __init__(self, source: IO[bytes], sink: IO[bytes], incoming: str) -> None:
        self.source, self.sink, self.incoming = source, sink, incoming
        self.messages: queue.Queue[Message] = queue.Queue()
        self.heard, self.ended, self.lock = time.monotonic(), False, threading.Lock()

    def is_lost(self) -> bool:
        return self.ended or time.monotonic() - self.heard > SILENCE_SECONDS

    def _read(self, size: int) -> bytes:
        self.heard = time.monotonic()
        return self.source.read1(size)  # type: ignore[attr-defined,no-any-return]

    def listen(self) -> None:
        try:
            for line in self.source:
                self.heard = time.monotonic()
                if message := json.loads(line[len(MARK) :]):
                    if "blob" in message:
                        message["path"] = os.path.join(self.incoming, os.urandom(8).hex())
                        message["actual"] = copy(self._read, message["size"], message["path"])
                    self.messages.put(message)
        except (OSError, ValueError) as error:
            self.send({"error": f"receiving the job failed: {error}"})
        finally:
            self.ended = True

    def receive(self) -> Message:
        while not self.is_lost():
            with contextlib.suppress(queue.Empty):
                return self.messages.get(timeout=0.1)
        raise SystemExit(1)

    def send(self, message: Message, path: str | None = None) -> None:
        with self.lock, contextlib.suppress(BrokenPipeError):
            self.sink.write(encode(message | ({"size": os.path.getsize(path)} if path else {})))
            if path:
                with open(path, "rb") as file:
                    shutil.copyfileobj(file, self.sink)
            self.sink.flush()


def _cache_folder(chosen: str | None) -> str:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "scons-prebuilt")
    default = "/data/scons-prebuilt" if os.path.exists("/TICI") else usual
    folder = os.path.abspath(chosen or os.environ.get("PREBUILT_CACHE") or default)
    is_anothers = os.path.exists(folder) and os.stat(folder).st_uid != os.getuid()
    return f"{folder}-{os.getuid()}" if is_anothers else folder


def _claim(jobs: str) -> str:
    """A new folder, locked for as long as this process lives. Those of dead jobs are removed."""
    os.makedirs(jobs, exist_ok=True)
    gate = os.open(jobs, os.O_RDONLY)
    fcntl.flock(gate, fcntl.LOCK_EX)
    for name in os.listdir(jobs):
        with contextlib.suppress(OSError):
            descriptor = os.open(os.path.join(jobs, name), os.O_RDONLY)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(os.path.join(jobs, name), ignore_errors=True)
            os.close(descriptor)
    work = os.path.realpath(tempfile.mkdtemp(dir=jobs))
    fcntl.flock(os.open(work, os.O_RDONLY), fcntl.LOCK_EX)
    os.close(gate)
    return work


def _lay_out(job: Message, received: str, work: str, link: Link) -> None:
    def place(name: str, digest: str) -> bool:
        try:
            with open(blob := os.path.join(received, digest), "rb") as file:
                os.utime(blob)
                return copy(file.read, os.path.getsize(blob), os.path.join(work, name)) == digest
        except FileNotFoundError:
            return False

    lacking = {name: digest for name, digest in job["files"].items() if not place(name, digest)}
    link.send({"missing": sorted(set(lacking.values()))})
    os.makedirs(received, exist_ok=True)
    for _ in set(lacking.values()):
        blob = link.receive()
        if blob["actual"] == blob["blob"]:
            os.replace(blob["path"], os.path.join(received, blob["blob"]))
    for name, digest in lacking.items():
        if not place(name, digest):
            raise OSError(f"{name} changed while it was sent")
    for name in job["executable"]:
        os.chmod(os.path.join(work, name), 0o755)
    for name in job["folders"]:
        os.makedirs(os.path.join(work, name), exist_ok=True)
    for name, target in job["links"].items():
        os.makedirs(os.path.dirname(os.path.join(work, name)), exist_ok=True)
        os.symlink(target, os.path.join(work, name))


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline()[len(MARK) :])
    link, work = Link(sys.stdin.buffer, sys.stdout.buffer, ""), None
    try:
        os.environ["PREBUILT_CACHE"] = cache = _cache_folder(job["cache"])
        os.makedirs(cache, mode=0o700, exist_ok=True)
        work = link.incoming = _claim(os.path.join(cache, "jobs"))
        threading.Thread(target=link.listen, daemon=True).start()
        _lay_out(job, os.path.join(cache, "received"), work, link)
        sys.path.insert(0, os.path.join(work, "plugin"))
        importlib.import_module("prebuilt.workstation.remote.far").run(job["request"], work, link)
    except Exception as error:
        link.send({"error": f"{type(error).__name__}: {error}"})
    finally:
        if work:
            shutil.rmtree(work, ignore_errors=True)
        os._exit(0)  # a normal exit would wait for the thread that reads stdin


if __name__ == "__main__":
    main()
