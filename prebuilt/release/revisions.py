"""A folder, a release archive or a git revision, as a folder whose records can be read."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from prebuilt.errors import PrebuiltError, UsageError
from prebuilt.records import check_file
from prebuilt.release import archive, contents
from prebuilt.storage import documents, files, git

_PLAIN_FILES = ("100644", "100755")


class _Blob(NamedTuple):
    path: str
    id: str
    size: int


@contextlib.contextmanager
def opened(name: str) -> Iterator[Path]:
    is_revision = git.succeeds(os.curdir, "rev-parse", "--verify", "--end-of-options", f"{name}^{{tree}}")
    is_path = os.path.isdir(name) or (archive.is_archive(name) and os.path.isfile(name))
    if is_revision and is_path:
        raise UsageError(f"{name} is both a path and a git revision", f"write ./{name} or {name}^0")
    if not is_revision and not is_path:
        raise UsageError(
            f"{name} is not a folder, a .tar.gz or a git revision here", "check the name; in a shallow clone, fetch it"
        )
    with contextlib.ExitStack() as stack:
        if is_path:
            folder, _ = stack.enter_context(contents.opened(name))
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="prebuilt-revision-")))
            _lay_out(name, folder)
        try:
            yield folder
        except PrebuiltError as error:
            if os.path.isdir(name):
                raise
            raise UsageError(str(error).replace(f"{folder}{os.sep}", f"{name}:")) from None


def _lay_out(revision: str, destination: Path) -> None:
    """Recreate a revision's folders that hold records.

    A pickle becomes an empty file of the same size, since only that is read.
    """
    blobs = list(_blobs(revision))
    folders = {os.path.dirname(blob.path) for blob in blobs if os.path.basename(blob.path) == check_file.NAME}
    for blob in blobs:
        if os.path.dirname(blob.path) in folders:
            path = destination / blob.path
            path.parent.mkdir(parents=True, exist_ok=True)
            is_read = blob.size <= (documents.MAX_BYTES if path.suffix == ".json" else files.POINTER_BYTES)
            path.write_bytes(git.output(os.curdir, "cat-file", "blob", blob.id) if is_read else b"")
            os.truncate(path, blob.size)


def _blobs(revision: str) -> Iterator[_Blob]:
    """The revision's files under the working folder, with paths relative to it."""
    listing = git.output(os.curdir, "ls-tree", "-r", "-l", "-z", "--end-of-options", revision)
    for line in filter(None, os.fsdecode(listing).split("\0")):
        facts, _, path = line.partition("\t")
        mode, _, identity, size = facts.split()
        if mode in _PLAIN_FILES and archive.is_safe_name(path):
            yield _Blob(path, identity, int(size))
