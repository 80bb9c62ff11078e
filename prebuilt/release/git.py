"""Questions to git."""

import subprocess

from prebuilt.errors import UsageError
from prebuilt.storage.files import StrPath


def output(folder: StrPath, *arguments: str) -> bytes:
    result = subprocess.run(["git", *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    if result.returncode:
        raise UsageError(f"git {arguments[0]} failed: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout


def succeeds(folder: StrPath, *arguments: str) -> bool:
    """False also where there is no git, as in a release."""
    try:
        output(folder, *arguments)
    except (UsageError, FileNotFoundError):
        return False
    return True
