"""Lists in sha256sum's format."""

import os
import posixpath
import re

from prebuilt.errors import UsageError
from prebuilt.storage import documents

_GNU = re.compile(r"\\?(?P<digest>[0-9a-fA-F]{64})[ \t][ *]?(?P<name>[^\0]+)")
_BSD = re.compile(r"\\?SHA256 ?\((?P<name>[^\0]+)\) ?= (?P<digest>[0-9a-fA-F]{64})")


def render(digests: dict[str, str]) -> bytes:
    return os.fsencode("".join(f"{digest}  {name}\n" for name, digest in sorted(digests.items())))


def parse(data: bytes, place: object) -> dict[str, str]:
    found: dict[str, str] = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", documents.decode(data, place)), 1):
        if not (line := line.strip()) or line.startswith("#"):
            continue
        if not (match := _GNU.fullmatch(line) or _BSD.fullmatch(line)):
            is_conflict = line.startswith(("<" * 7, "=" * 7, ">" * 7))
            cause = "a merge conflict marker" if is_conflict else "expected a SHA-256, two spaces and a file name"
            raise UsageError(f"{place}, line {number}: {cause}", "get the list again")
        name, digest = posixpath.normpath(match["name"].replace("\\\\", "\\")), match["digest"].lower()
        if found.setdefault(name, digest) != digest:
            raise UsageError(f"{place}, line {number}: {name} is listed twice, with two digests", "keep one")
    return found
