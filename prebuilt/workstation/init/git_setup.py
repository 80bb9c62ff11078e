"""What git must be told: which files to let in, and how to merge a check file."""

from pathlib import Path

from prebuilt.records import check_file
from prebuilt.storage import documents, durable, git
from prebuilt.workstation.init.own_files import VENDORED

ATTRIBUTES = [f"{check_file.NAME} merge=prebuilt", "*.pkl* -text"]
_HEADING = "# scons-prebuilt"


def ignore_lines(committed: str, is_vendored: bool) -> list[str]:
    """Builds for one machine ignore themselves, so only the committed folder is named."""
    lines = [f"!/{committed}/*.pkl*", f"!/{committed}/*.json"]
    return lines + ([f"!/{VENDORED}/", f"!/{VENDORED}/**", f"/{VENDORED}/**/__pycache__/"] if is_vendored else [])


def lacking(path: Path, lines: list[str]) -> list[str]:
    present = documents.decode(path.read_bytes(), path).splitlines() if path.exists() else []
    return [line for line in lines if line not in present]


def append(path: Path, lines: list[str]) -> None:
    before = path.read_bytes() if path.exists() else b""
    line_end = "\r\n" if b"\r\n" in before else "\n"
    gap = [] if not before else [""] if before.endswith(b"\n") else ["", ""]
    durable.replace(path, before + line_end.join([*gap, _HEADING, *lines, ""]).encode())


def set_merge_driver(root: Path, is_vendored: bool) -> str:
    """git keeps this for each clone, outside the tree. Returns what to tell the user."""
    program = "PYTHONPATH=site_scons python3 -m prebuilt" if is_vendored else "prebuilt"
    if not (root / ".git").exists():
        return "this is not the top of a git checkout, so the merge driver is not set; in a clone, run prebuilt init"
    git.output(root, "config", "merge.prebuilt.driver", f"{program} merge %O %A %B")
    return "set this clone's merge driver; in each other clone, run prebuilt init once"
