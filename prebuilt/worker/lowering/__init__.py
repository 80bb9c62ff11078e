"""Keeps what tinygrad makes of each kernel between compiles."""

import hashlib
import os
from typing import Any

from prebuilt.storage import cache
from prebuilt.worker import hooks
from prebuilt.worker.settings import SETTINGS


def install() -> None:
    hooks.after_import("tinygrad.device", _checksum_binaries)


def _checksum_binaries(device: Any) -> None:
    """tinygrad's own table of compiled kernels would hand back a damaged one."""

    def entry(compiler: str, source: str) -> str:
        return os.path.join(SETTINGS.kernels, hashlib.sha256(f"{compiler}\0{source}".encode()).hexdigest())

    device.diskcache_get = lambda compiler, source: cache.read_entry(entry(compiler, source))
    device.diskcache_put = lambda compiler, source, binary: cache.write_entry(entry(compiler, source), binary)
