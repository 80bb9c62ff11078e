"""The load check: do a record's pickles unpickle on the tree's own tinygrad?"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from prebuilt import kinds, machine
from prebuilt.children.child import Child
from prebuilt.children.standalone import child_for
from prebuilt.errors import PrebuiltError
from prebuilt.kinds.model import ModelSpec
from prebuilt.records import flags
from prebuilt.records.record import Record
from prebuilt.scan import scan
from prebuilt.scan.declaration import Declaration
from prebuilt.storage import files, pickles
from prebuilt.tasks.loading import LOAD_CHECK, LoadCheck
from prebuilt.verify.assess import Assessment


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
                raise PrebuiltError(f"{name} is a Git LFS pointer", "run git lfs pull")
            target = pickles.survey(file)
    except pickles.BrokenPickle as error:
        raise PrebuiltError(f"{name} is not a whole pickle: {error}", "compile it again") from None
    if target == "QCOM" and flags.target(recorded) == flags.IR3:
        target = flags.IR3  # before 0.14 a pickle does not name its renderer
    if not target.startswith("QCOM") and not machine.has_gpu(target):
        raise PrebuiltError(f"{name} loads only with a {target} GPU", "try it on a machine that has one")
    with child_for(name, flags_to_load(recorded, target), package, import_path) as child:
        if target == "CPU":
            child.environment.require_clang()
        yield child


def check(declaration: Declaration, package: str | None, input_types: Mapping[str, str]) -> None:
    """Raises unless every pickle loads. A model's inputs must also be those of its metadata."""
    spec, folder = kinds.spec_of(declaration.settings), Path(declaration.folder)
    if isinstance(spec, ModelSpec):
        requests = [LoadCheck(folder / spec.pickle, folder / spec.metadata, input_types)]
    else:
        requests = [LoadCheck(folder / name) for name in spec.outputs if name.endswith(".pkl")]
    import_path = scan.import_path(declaration, package)
    for request in requests:
        with child_to_load(str(request.path), declaration.flags, package, import_path) as child:
            child.task(f"the load check of {request.path.name}", LOAD_CHECK, request)


def with_load_check(found: Assessment) -> Assessment:
    """A pickle is code, so only one whose digests have passed is loaded."""
    if not found.verdict.ok or not found.record:
        return found
    try:
        if "tinygrad" in found.facts.recipe and not found.package:
            raise PrebuiltError("the load check needs a tinygrad", "name one with --tinygrad DIR")
        types = found.record.built.input_types if isinstance(found.record, Record) else {}
        check(found.declaration, found.package, types)
    except PrebuiltError as error:
        return found.given(found.facts._replace(load_fault=str(error)))
    return found.noting("passed the load check")
