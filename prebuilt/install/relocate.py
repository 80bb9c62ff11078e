"""Moves a build to another folder, or removes it, record and all."""

import contextlib
import os
import shutil

from prebuilt.console import Console
from prebuilt.install import stage
from prebuilt.records import check_file
from prebuilt.records.record import AnyRecord, Record
from prebuilt.storage import files, gitignore, links


def moved(record: Record, source: str, destination: str) -> Record:
    root = os.path.relpath(os.path.join(source, record.layout.root), destination)
    return record._replace(layout=record.layout._replace(root=root))


def move(record: Record, source: str, destination: str, console: Console) -> None:
    """It is installed there before it is removed here, so a crash leaves two copies and never none."""
    with stage.held(destination, record.name, console.pause) as staged:
        for name in record.pinned_files:
            for form in files.forms(os.path.join(source, name)):
                shutil.copy(form, staged.out)
        links.remove(destination, record.outputs)
        gitignore.let_in(destination, record.pinned_files)
        staged.install(moved(record, source, destination), console.say)
    remove(record, source, console)


def remove(record: AnyRecord, folder: str, console: Console) -> None:
    """Copies of its files stay in the cache."""
    with stage.held(folder, record.name, console.pause) as staged:
        staged.remove()
    if isinstance(record, Record) and record.layout.placement.local:
        is_last = not os.path.exists(os.path.join(folder, check_file.NAME))
        gitignore.let_in(folder, [*record.pinned_files, check_file.NAME] if is_last else record.pinned_files)
    with contextlib.suppress(OSError):  # something else is in it
        os.rmdir(folder)
