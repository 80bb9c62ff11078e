"""What a strip makes of PrebuiltSelect and commit=False: one copy of each build, where the daemons look."""

import os
from collections.abc import Callable, Iterator

from prebuilt.build import relocate
from prebuilt.children.console import Console
from prebuilt.errors import PrebuiltError
from prebuilt.records import check_file
from prebuilt.records.record import Record
from prebuilt.scan.declaration import Declaration, as_recorded, is_inside
from prebuilt.storage import gitignore, links
from prebuilt.verify.assess import Assessment


def settle(assessments: list[Assessment], base: str, dry_run: bool, say: Callable[[str], None]) -> None:
    """Moves the first committed build of each selection to the selected paths, and deletes this machine's builds.

    `assessments` have passed the gate. Run again after a crash, it finishes.
    """
    refuse_local(assessments)
    moves, console = list(_moves(assessments, base)), Console()
    for record, source, destination in moves:
        if not dry_run:
            relocate.move(record, source, destination, console)
        say(f"{'would move' if dry_run else 'moved'} {_shown(source, record)} to {os.path.relpath(destination)}")
    for folder in map(os.path.dirname, check_file.find(base)):
        for each in check_file.in_folder(folder).records():
            if isinstance(each, Record) and each.layout.placement.local:
                if not dry_run:
                    delete(each, folder, console)
                say(f"{'would delete' if dry_run else 'deleted'} {_shown(folder, each)}, a build for this machine only")


def refuse_local(assessments: list[Assessment]) -> None:
    for found in assessments:
        if isinstance(found.record, Record) and found.record.layout.placement.local:
            raise PrebuiltError(
                f"{found.declaration.label} is declared commit=False, so no release takes it",
                "name a folder of committed builds",
            )


def _moves(assessments: list[Assessment], base: str) -> Iterator[tuple[Record, str, str]]:
    selected = [
        (found.record, found.declaration.folder, destination)
        for found in assessments
        if isinstance(found.record, Record) and (destination := _destination(found.declaration))
    ]
    taken: set[tuple[str, str]] = set()
    # Of two copies that a crash left, the one that has yet to move comes first.
    for record, source, destination in sorted(selected, key=lambda s: (s[0].layout.placement.rank, s[1] == s[2])):
        paths = {(destination, name) for name in record.outputs}
        if source != destination and not paths & taken:
            _require_room(record, source, destination, base)
            yield record, source, destination
        taken |= paths


def _destination(declaration: Declaration) -> str:
    placement = declaration.placement
    return declaration.path(placement.selected_in) if placement and placement.selected_in else ""


def _require_room(record: Record, source: str, destination: str, base: str) -> None:
    place = os.path.relpath(destination)
    if not is_inside(os.path.relpath(destination, base)):
        raise PrebuiltError(f"{_shown(source, record)} is selected into {place}", "strip a folder that holds that too")
    for other in check_file.in_folder(destination).records():
        is_its_copy = other.name == record.name and isinstance(other, Record) and other.layout.placement.selected_in
        if not is_its_copy and (other.name == record.name or other.outputs.keys() & record.outputs.keys()):
            raise PrebuiltError(
                f"{_shown(source, record)} cannot move to {place}, where {other.name} is recorded",
                "rename one of them, or delete that record and its files",
            )


def delete(record: Record, folder: str, console: Console) -> None:
    destination = _destination(as_recorded(folder, record))
    if os.path.isdir(destination):
        links.remove(destination, record.outputs)
        gitignore.let_in(destination, record.outputs)
    relocate.remove(record, folder, console)


def _shown(folder: str, record: Record) -> str:
    return os.path.relpath(os.path.join(folder, record.name))
