"""Keeps tinygrad's schedules and lowered kernels between compiles: most of a compile is making them."""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from prebuilt.storage import cache
from prebuilt.worker import compat, progress
from prebuilt.worker.settings import SETTINGS


class Table(MutableMapping[Any, Any]):
    """A dict with a file behind each entry. The folder is named for everything that the keys leave out."""

    def __init__(self, kind: str, added: Callable[[str], None]) -> None:
        self.kind, self.added = kind, added
        self.known: dict[Any, Any] = {}

    def _path(self, key: Any) -> str:
        return os.path.join(SETTINGS.kernels, hashlib.sha256(repr((self.kind, key)).encode()).hexdigest())

    def __getitem__(self, key: Any) -> Any:
        if key not in self.known and (saved := cache.read_entry(self._path(key))):
            self.known[key] = pickle.loads(saved)
        return self.known[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.known.get(key) is value:
            return
        self.known[key] = value
        self.added(self.kind)
        cache.write_entry(self._path(key), pickle.dumps(value))

    def __delitem__(self, key: Any) -> None:
        del self.known[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.known)

    def __len__(self) -> int:
        return len(self.known)


class Lowering:
    """Turns the cache on, and counts the kernels that it lacked."""

    def __init__(self) -> None:
        self.count = 0
        sys.setrecursionlimit(50_000)  # pickle recurses once per UOp in a chain
        compat.keep_lowered_kernels(lambda kind: Table(kind, self._added))

    def _added(self, kind: str) -> None:
        if kind == "kernel":
            self.count += 1
            progress.detail(f"{self.count} kernels lowered")
