"""Git's settings for a folder of committed builds. Kept in that folder, they override the fork's and move with it."""

import os
from pathlib import Path

from prebuilt.records import check_file

TEXTS = {
    ".gitignore": "# scons-prebuilt: these builds are committed\n!*\n.*.partial\n",
    ".gitattributes": f"# scons-prebuilt\n{check_file.NAME} merge=prebuilt linguist-generated\n*.pkl* -text\n",
}


def add(folder: str) -> None:
    """Write the files if the folder has a check file. Existing ones are left alone."""
    if os.path.exists(os.path.join(folder, check_file.NAME)) and os.access(folder, os.W_OK):
        for name, text in TEXTS.items():
            if not os.path.lexists(path := Path(folder, name)):
                path.write_text(text)


def remove(folder: str) -> None:
    """Delete the files, unless the user has edited them."""
    for name, text in TEXTS.items():
        if (path := Path(folder, name)).is_file() and path.read_text(errors="replace") == text:
            path.unlink()
