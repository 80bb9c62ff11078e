"""The step of a PrebuiltCommand."""

from __future__ import annotations

import contextlib
import os
import shlex
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prebuilt.core import protocol
from prebuilt.core.documents import Json

if TYPE_CHECKING:
    from prebuilt.jobs.job import Job


def run(job: Job) -> Json:
    job.console.phase(job.name, "running its command")
    in_place = "in_place" in job.recipe
    with contextlib.ExitStack() as stack:
        stack.enter_context(job.stage.guarding(job.declaration.outputs, in_place))
        places = {
            protocol.STAGE: job.stage.folder if in_place else job.stage.out,
            protocol.ROOT: job.declaration.root,
            protocol.HOME: os.path.expanduser("~"),
        }
        command = job.recipe["command"]
        for marker, folder in places.items():
            if marker in command:
                path = stack.enter_context(_plain_path(str(folder)))
                command = command.replace(marker, path)
        job.child.run("its command", ["/bin/sh", "-c", command])
    for name in job.declaration.outputs:
        job.require_output(job.stage.out / name, "its command")
    return {"checks": ["outputs whole"]}


@contextlib.contextmanager
def _plain_path(folder: str) -> Iterator[str]:
    """A name for the folder that means the same in any quoting, or none."""
    if shlex.quote(folder) == folder:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="prebuilt-", dir="/tmp") as temporary:
        os.symlink(folder, link := os.path.join(temporary, "link"))
        yield link
