"""Whether a compile used what its recipe says: no unseen imports, no flags that nothing reads."""

import os
import re
from pathlib import Path

from prebuilt import protocol
from prebuilt.children.job import Job
from prebuilt.errors import PrebuiltError
from prebuilt.records import flags, recipe
from prebuilt.records.recipe import Role
from prebuilt.scan import scan, tinygrad_tree
from prebuilt.scan.declaration import is_inside
from prebuilt.scan.snapshot import Snapshot
from prebuilt.storage.digests import Digests

_BINDINGS = "tinygrad/runtime/autogen/"  # large, and full of names that are no flags
_QUOTED = rb"""["']%s["']"""


def check_imports(job: Job) -> None:
    """A script can import what no scanner could foresee. Its edits would then go unnoticed."""
    imported = {os.path.relpath(path, job.declaration.root) for path in job.child.imported_files()}
    unseen = {n for n in imported if is_inside(n) and protocol.STAGE_PREFIX not in n} - recipe.inputs(job.recipe).keys()
    snapshot = Snapshot(Digests())
    for script in recipe.inputs(job.recipe, Role.SCRIPT) if unseen else ():
        unseen -= set(scan.imported_by(job.declaration, script, job.package, snapshot, cut=False))
    ignored = tuple(
        f"/{name.replace('.', '/')}{end}" for name in job.recipe.get("ignore_imports", ()) for end in ("/", ".py")
    )
    if unseen := {name for name in unseen if not any(part in f"/{name}" for part in ignored)}:
        raise PrebuiltError(
            f"the compile imported {', '.join(sorted(unseen))}, which the scan did not find",
            "list it as a source, put its folder in ENV['PYTHONPATH'], or name it in ignore_imports",
        )


def notice_unread_flags(job: Job) -> None:
    if not job.package:
        return
    unread = {name: value for name, value in job.declaration.flags.items() if name not in ("DEV", "CC")}
    scripts = map(job.declaration.path, recipe.inputs(job.recipe, Role.SCRIPT, Role.IMPORT))
    listed = tinygrad_tree.list_files(job.package, None)
    for path in (*scripts, *(path for name, path in listed.items() if not name.startswith(_BINDINGS))):
        if unread:
            text = Path(path).read_bytes()
            unread = {name: value for name, value in unread.items() if not re.search(_QUOTED % name.encode(), text)}
    if unread:
        job.console.say(f"{job.name}: this tinygrad does not read {flags.spell(unread)}; was it renamed?")
