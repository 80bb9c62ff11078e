"""Whether a compile used what its recipe says: no unseen imports, no flags that nothing reads."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from prebuilt.core import flags, protocol, recipe
from prebuilt.core.digests import Digests
from prebuilt.core.errors import PrebuiltError
from prebuilt.inputs import scan, tinygrad_tree
from prebuilt.inputs.declaration import is_inside
from prebuilt.inputs.snapshot import Snapshot

if TYPE_CHECKING:
    from prebuilt.jobs.job import Job

_QUOTED = rb"""["']%s["']"""


def check_imports(job: Job) -> None:
    """A script can import what no scanner could foresee. Its edits would then go unnoticed."""
    imported = {os.path.relpath(path, job.declaration.root) for path in job.child.imported_files()}
    unseen = {n for n in imported if is_inside(n) and protocol.STAGE_PREFIX not in n} - recipe.inputs(job.recipe).keys()
    snapshot = Snapshot(Digests())
    for script in recipe.inputs(job.recipe, "script") if unseen else ():
        unseen -= set(scan.imported_by(job.declaration, script, job.package, snapshot, cut=False))
    ignored = tuple(
        f"/{name.replace('.', '/')}{end}" for name in job.recipe.get("ignore_imports", ()) for end in ("/", ".py")
    )
    if unseen := {name for name in unseen if not any(part in f"/{name}" for part in ignored)}:
        raise PrebuiltError(
            f"the compile imported {', '.join(sorted(unseen))}, which the scan did not find; list it as a "
            "source, put its folder in ENV['PYTHONPATH'], or name it in ignore_imports"
        )


def notice_unread_flags(job: Job) -> None:
    if not job.package:
        return
    unread = {name: value for name, value in job.declaration.flags.items() if name not in ("DEV", "CC")}
    scripts = map(job.declaration.path, recipe.inputs(job.recipe, "script", "import"))
    for path in (*scripts, *tinygrad_tree.list_files(job.package, None).values()):
        if unread and "autogen" not in path:
            text = Path(path).read_bytes()
            unread = {name: value for name, value in unread.items() if not re.search(_QUOTED % name.encode(), text)}
    if unread:
        job.console.say(f"{job.name}: this tinygrad does not read {flags.spell(unread)}; was it renamed?")
