"""Record pickles without compiling them.

A folder: upgrade each old record under it that verifies. A model's .onnx file: record the pickles beside it,
built by hand. A .pkl file with no source, such as a download: pin its bytes, its device and the tree's tinygrad.
For anything else that an SConscript declares, use scons --prebuilt-adopt.
"""

import argparse
import os
import re
from collections.abc import Iterator

from prebuilt import kinds
from prebuilt.build import adopt
from prebuilt.cli import options
from prebuilt.console import Console
from prebuilt.errors import PrebuiltError
from prebuilt.inputs.declaration import Declaration
from prebuilt.kinds.model import ModelSpec
from prebuilt.records import check_file, flags
from prebuilt.records.record import AnyRecord, Record
from prebuilt.storage import files
from prebuilt.storage.digests import Digests
from prebuilt.verify.declarations import from_record, standard_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    parser.add_argument("--refresh", action="store_true", help="renew the old signature of each fresh model")
    parser.add_argument(
        "--profile", default="qcom", choices=flags.PROFILES, help="as in the SConscript (default: qcom)"
    )
    parser.add_argument("--flags", help="as in the SConscript")
    parser.add_argument(
        "--builtin",
        action="store_true",
        help="the SConscript names no compiler or metadata_script, though the tree has them",
    )


def run(arguments: argparse.Namespace) -> int:
    console, known, status = Console(), Digests(), 0
    declarations = list(_declarations(arguments))
    if not declarations:
        raise PrebuiltError(
            f"no record under {', '.join(arguments.paths)}",
            "to record pickles that have none, name the .onnx or the .pkl file",
        )
    for declaration in declarations:
        try:
            (adopt.refresh if arguments.refresh else adopt.adopt)(declaration, known, console)
        except PrebuiltError as error:
            console.warn(str(error))
            status = max(status, error.exit_status)
    return status


def _declarations(arguments: argparse.Namespace) -> Iterator[Declaration]:
    def model(folder: str, name: str) -> Declaration:
        return standard_model(folder, name, arguments.profile, arguments.flags, not arguments.builtin)

    for path in arguments.paths:
        folder, file = os.path.split(files.whole_name(os.path.abspath(path)))
        if file.endswith((".onnx", ".pkl")):
            name = re.sub(r"(\.onnx|_tinygrad\.pkl|_metadata\.pkl|\.pkl)$", "", file)
            declaration, checks = model(os.path.realpath(folder), name), check_file.in_folder(folder)
            is_models = file in declaration.outputs and files.exists(declaration.path(declaration.onnx))
            if file.endswith(".onnx") or is_models:
                record = checks.get(name) if arguments.refresh else None
                yield from_record(folder, record) if record else declaration
            else:
                yield _for_pickle(file, declaration, list(checks.records()))
            continue
        for found in check_file.find(path):
            folder = os.path.dirname(os.path.realpath(found))
            for record in check_file.CheckFile(found).records():
                if not isinstance(record, Record):
                    yield model(folder, record.name)
                elif isinstance(kinds.spec_of(record.recipe), ModelSpec) or not arguments.refresh:
                    yield from_record(folder, record)


def _for_pickle(file: str, model: Declaration, records: list[AnyRecord]) -> Declaration:
    """For a pickle with no ONNX file beside it. `model` is what one would declare."""
    owner = next((record for record in records if file in record.outputs), None)
    if isinstance(owner, Record):
        return from_record(model.folder, owner)
    if owner:
        return adopt.without_source(model._replace(name=owner.name), sorted(owner.outputs, reverse=True))
    if not files.exists(os.path.join(model.folder, file)):
        raise PrebuiltError(f"{os.path.join(model.folder, file)} is missing", "check the path")
    if any(record.name == model.name for record in records):
        raise PrebuiltError(f"{file} would be recorded as {model.name}, which is another's name", "rename the file")
    pair = [name for name in model.outputs if files.exists(os.path.join(model.folder, name))]
    return adopt.without_source(model, pair if file in pair else [file])
