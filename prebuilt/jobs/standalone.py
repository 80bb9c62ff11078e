"""Children for commands that look at a pickle, rather than build one."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from prebuilt.console import Console
from prebuilt.inputs.snapshot import Snapshot
from prebuilt.jobs.child import Child
from prebuilt.jobs.environment import Environment
from prebuilt.records import flags
from prebuilt.storage import cache
from prebuilt.storage.digests import Digests


@contextlib.contextmanager
def child_for(
    name: str, with_flags: flags.Flags, package: str | None, import_path: Sequence[str] = ()
) -> Iterator[Child]:
    known = Digests(package)
    tinygrad_files = Snapshot(known).tinygrad(package, None) if package else None
    known.save()
    environment = Environment(with_flags, package, tinygrad_files, import_path)
    console = Console(quiet=not sys.stderr.isatty(), stream=sys.stderr)
    with cache.kept_within_limit(), tempfile.TemporaryDirectory(prefix="prebuilt-") as scratch:
        try:
            yield Child(name, environment, scratch, Path(scratch), console)
        finally:
            console.finished(name)
