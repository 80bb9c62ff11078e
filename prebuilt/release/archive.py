"""A release as one .tar.gz. Writing is reproducible, and reading treats the archive as untrusted."""

import gzip
import os
import shutil
import tarfile
import zlib
from pathlib import Path

from prebuilt.errors import PrebuiltError, UsageError, naming
from prebuilt.protocol import ARCHIVE_SUFFIXES
from prebuilt.storage import files, typed

MAX_BYTES = 8 << 30
MAX_MEMBERS = 10_000


def is_archive(path: files.StrPath) -> bool:
    return os.fspath(path).endswith(ARCHIVE_SUFFIXES) and not os.path.isdir(path)


def write(folder: Path, destination: Path) -> None:
    paths = sorted(filter(Path.is_file, folder.rglob("*")))
    if len(paths) > MAX_MEMBERS or sum(path.stat().st_size for path in paths) > MAX_BYTES:
        raise PrebuiltError(
            f"{destination.name} would be past the limit of {MAX_MEMBERS} files or {MAX_BYTES >> 30} GiB",
            "package fewer builds, or use larger chunks",
        )
    with (
        open(destination, "wb") as raw,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=raw, mtime=0) as compressed,  # weights barely compress
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.PAX_FORMAT) as archive,
    ):
        for path in paths:
            member = tarfile.TarInfo(path.relative_to(folder).as_posix())
            member.size, member.mode = path.stat().st_size, 0o755 if path.stat().st_mode & 0o100 else 0o644
            with path.open("rb") as file:
                archive.addfile(member, file)


class _Bounded(gzip.GzipFile):
    """Limits the size of a read, since tarfile reads an extended header in one piece whatever size it claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= files.BLOCK or self.tell() > 2 * MAX_BYTES:
            raise tarfile.ReadError("a header is too large")
        return super().read(size)


def is_safe_name(name: str) -> bool:
    return all(map(typed.is_file_name, name.split("/")))


def extract(source: files.StrPath, folder: Path) -> list[str]:
    """Extract into an empty folder, refusing anything but plain files. Returns their names."""
    if not os.path.isfile(source):
        raise UsageError(f"{source} does not exist", "name an archive")
    names, total = [], 0
    try:
        with _Bounded(source) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            for count, member in enumerate(archive):
                name, total = member.name.removeprefix("./"), total + member.size
                if refusal := _refusal(member, name, count, total, folder):
                    raise PrebuiltError(f"{source}: the member {member.name!r} {refusal}", "get the archive again")
                if content := archive.extractfile(member):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with naming(f"{name} of {source}"), open(folder / name, "xb") as file:
                        shutil.copyfileobj(content, file, files.BLOCK)
                    if member.mode & 0o100:
                        (folder / name).chmod(0o755)
                    names.append(name)
            while stream.read(files.BLOCK):  # to the end, where gzip checks its sum
                pass
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, RecursionError, ValueError) as error:
        raise PrebuiltError(f"{source} is not a whole .tar.gz ({error})", "get it again") from None
    return names


def _refusal(member: tarfile.TarInfo, name: str, count: int, total: int, folder: Path) -> str:
    if member.isdir() and name == ".":
        return ""
    if not is_safe_name(name):
        return "is an absolute path, or leads out of the folder"
    if not (member.isreg() or member.isdir()) or member.issparse():
        return "is a link or a special file"
    if count >= MAX_MEMBERS or total > MAX_BYTES or member.size < 0:
        return f"takes it past the limit of {MAX_MEMBERS} files or {MAX_BYTES >> 30} GiB"
    return "appears twice" if member.isreg() and (folder / name).exists() else ""
