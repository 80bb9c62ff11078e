"""The load check: do a record's pickles unpickle on the tree's own tinygrad?"""

import contextlib
import os
from collections.abc import Iterator, Sequence

from prebuilt.core import files, flags, machine, pickles, recipe, verdict
from prebuilt.core.errors import PrebuiltError
from prebuilt.inputs import scan
from prebuilt.inputs.assess import Assessment
from prebuilt.inputs.declaration import Declaration
from prebuilt.jobs.child import Child
from prebuilt.jobs.standalone import child_for


def flags_to_load(recorded: flags.Flags, target: str) -> flags.Flags:
    """The recorded flags, unless the pickle is for another device than they say."""
    if not target or flags.target(recorded) == target:
        return recorded
    return flags.resolve({"QCOM": "qcom", flags.IR3: "qcom-ir3"}.get(target), {"DEV": target})[0]


@contextlib.contextmanager
def child_to_load(
    path: str, recorded: flags.Flags, package: str | None, import_path: Sequence[str] = ()
) -> Iterator[Child]:
    """A child that can unpickle this file, with host memory standing in for an absent Adreno GPU."""
    name = os.path.basename(path)
    try:
        with files.open_joined(path) as file:
            if files.pointer_oid(file.read(files.POINTER_BYTES)):
                raise PrebuiltError(f"{name} is a Git LFS pointer; run git lfs pull")
            target = pickles.survey(file)
    except pickles.BrokenPickle as error:
        raise PrebuiltError(f"{name} is not a whole pickle: {error}; compile it again") from None
    if target == "QCOM" and flags.target(recorded) == flags.IR3:
        target = flags.IR3  # before 0.14 a pickle does not name its renderer
    if not target.startswith("QCOM") and not machine.has_gpu(target):
        raise PrebuiltError(f"{name} loads only with a {target} GPU; try it on a machine that has one")
    with child_for(name, flags_to_load(recorded, target), package, import_path) as child:
        if target == "CPU":
            child.environment.require_clang()
        yield child


def check(declaration: Declaration, package: str | None, input_types: dict[str, str]) -> None:
    """Raises unless every pickle loads. A model's inputs must also be those of its metadata."""
    paths = [os.path.join(declaration.folder, name) for name in declaration.outputs]
    metadata = paths.pop() if recipe.is_model(declaration.settings) else None
    for path in filter(lambda path: path.endswith(".pkl"), paths):
        with child_to_load(path, declaration.flags, package, scan.import_path(declaration, package)) as child:
            what = f"the load check of {os.path.basename(path)}"
            child.task(what, "loading.load_check", path=path, metadata=metadata, dtypes=input_types)


def with_load_check(found: Assessment) -> Assessment:
    """A pickle is code, so only one whose digests have passed is loaded."""
    if not found.verdict.ok or not found.record:
        return found
    try:
        if "tinygrad" in found.facts.recipe and not found.package:
            raise PrebuiltError("the load check needs a tinygrad; name one with --tinygrad DIR")
        check(found.declaration, found.package, found.record.built.get("input_types", {}))
    except PrebuiltError as error:
        return found._replace(verdict=verdict.Verdict(verdict.UNLOADABLE, (str(error),)))
    return found._replace(verdict=found.verdict._replace(notes=(*found.verdict.notes, "passed the load check")))
