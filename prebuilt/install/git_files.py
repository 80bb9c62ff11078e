"""What git is told in a folder of committed builds. There it outranks the fork's own rules, and moves with them."""

import os
from pathlib import Path

from prebuilt.records import check_file

TEXTS = {
    ".gitignore": "# scons-prebuilt: these builds are committed\n!*\n.*.partial\n",
    ".gitattributes": f"# scons-prebuilt\n{check_file.NAME} merge=prebuilt linguist-generated\n*.pkl* -text\n",
}


def add(folder: str) -> None:
    """Once something is recorded there. A file that is there already stays as it is."""
    if os.path.exists(os.path.join(folder, check_file.NAME)) and os.access(folder, os.W_OK):
        for name, text in TEXTS.items():
            if not os.path.lexists(path := Path(folder, name)):
                path.write_text(text)


def remove(folder: str) -> None:
    """Unless they were edited."""
    for name, text in TEXTS.items():
        if (path := Path(folder, name)).is_file() and path.read_text(errors="replace") == text:
            path.unlink()
