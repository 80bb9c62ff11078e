"""Copies, in the cache, of files that are about to be replaced or deleted."""

import shutil
from collections.abc import Callable
from pathlib import Path

from prebuilt.storage import cache, digests, durable, files


def put_copy(source: Path, destination: Path, say: Callable[[str], None]) -> None:
    """Copy in a file that has no record. A different file that was at `destination` is saved first."""
    if (digest := digest_of(destination)) and digest != digest_of(source):
        say(f"the old {destination.name} is saved as {save_copy(destination, digest)}")
    destination.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(destination) as partial:
        shutil.copyfile(source, partial)
        durable.flush(partial)


def save_copy(path: Path, digest: str) -> Path:
    root = Path(cache.writable_folder())
    saved = root / "replaced" / f"{digest[:12]}-{path.name}"
    if digest_of(saved) != digest:
        saved.parent.mkdir(exist_ok=True)
        with files.replacing(saved, racing=True) as partial:  # so that a full disk leaves no partial copy
            shutil.copyfile(path, partial)
            durable.flush(partial)
        durable.flush(saved.parent)
    cache.mark_used(saved)
    return saved


def digest_of(path: Path) -> str | None:
    return digests.of_bytes([path]) if path.is_file() else None
