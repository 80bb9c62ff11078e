"""Makes a release in place, by deleting the ONNX sources of verified builds."""

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from prebuilt.records import recipe
from prebuilt.scan.declaration import is_inside
from prebuilt.storage import digests, files, replaced
from prebuilt.verify.assess import Assessment


def strip(
    assessments: list[Assessment], base: str, dry_run: bool, say: Callable[[str], None], warn: Callable[[str], None]
) -> None:
    recorded = {
        os.path.join(each.declaration.folder, name) for each in assessments for name in each.declaration.outputs
    }
    doomed: set[str] = set()
    kept: set[str] = set()
    for each in assessments:
        for name in recipe.inputs(each.facts.recipe, recipe.Role.ONNX, recipe.Role.EXTERNAL):
            path = each.declaration.path(name)
            # Nothing could vouch for a generated file that has no record, once it was gone.
            is_unvouched = name in each.facts.recipe.get("generated", ()) and path not in recorded
            (kept if is_unvouched or not is_inside(os.path.relpath(path, base)) else doomed).add(path)
    for path in sorted(kept):
        say(f"kept {os.path.relpath(path)}: it is outside the folder, or is generated and has no record of its own")
    forms = [form for path in sorted(doomed - kept) for form in files.forms(path)]
    for form in forms:
        if not _git_has(form):
            copy = "" if dry_run else f"; it is saved as {replaced.save_copy(Path(form), digests.of_bytes([form]))}"
            warn(f"warning: git could not give {os.path.relpath(form)} back{copy}")
    # A manifest goes first: without it, what a crash leaves of the chunks is no longer a file.
    for form in sorted(forms, key=lambda form: not form.endswith((files.MANIFEST, ".onnx"))):
        if not dry_run:
            os.unlink(form)
        say(f"{'would delete' if dry_run else 'deleted'} {os.path.relpath(form)}")


def _git_has(path: str) -> bool:
    if not shutil.which("git"):
        return False
    folder, name = os.path.split(path)
    questions = (["cat-file", "-e", f"HEAD:./{name}"], ["diff", "--quiet", "HEAD", "--", f":(literal){name}"])
    return not any(subprocess.run(["git", *each], cwd=folder, capture_output=True).returncode for each in questions)
