"""Builds one declaration from the command line, as scons would."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prebuilt.cli import options
from prebuilt.core import recipe
from prebuilt.core.digests import Digests
from prebuilt.core.documents import Json
from prebuilt.inputs.declaration import Declaration, name_in_tree
from prebuilt.jobs.build import Build, Options
from prebuilt.jobs.console import Console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--calibration", metavar="PATH", help="samples to quantise with: a set, or .npz or .npy files")
    parser.add_argument("--samples", metavar="PATH", help="samples to validate on")
    parser.add_argument("--input-name", metavar="NAME", help="the input that a bare .npy file holds")
    parser.add_argument("--out-dir", metavar="DIR", help="default: the ONNX file's folder")
    options.add_shapes(parser)
    options.add_thresholds(parser)


def given_values(arguments: argparse.Namespace) -> Json:
    paths = {part: getattr(arguments, part) for part in ("calibration", "samples", "out_dir")}
    return recipe.without_defaults(
        {part: path and os.path.abspath(path) for part, path in paths.items()}
        | {
            "input_name": arguments.input_name,
            "input_specs": options.shapes(arguments),
            "thresholds": options.thresholds(arguments),
        }
    )


def declare(kind: Callable[..., Declaration], model: Path, values: Json) -> Declaration:
    """Names are from the nearest SConstruct above the model, so that the same SConscript line reuses the build."""
    tops = (folder for folder in model.resolve().parents if (folder / "SConstruct").is_file())
    root = str(next(tops, model.resolve().parent))
    declaration = kind(model.stem, values, root, values.get("out_dir") or model.parent, os.path.abspath)
    return declaration._replace(named={name_in_tree(root, str(model)): "onnx"} | declaration.named)


def build(declaration: Declaration, make_job: Callable[..., Any], console: Console) -> None:
    Build(declaration, Options(make_job, strict=True), Digests(), console).run()
    print(os.path.relpath(os.path.join(declaration.folder, declaration.outputs[0])))
