"""Make MODEL_int8.onnx with onnxruntime, gate it against the float model, and record it. Needs no account."""

import argparse
from pathlib import Path

from prebuilt.console import Console
from prebuilt.kinds import quantize
from prebuilt.workstation.hub import building


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    building.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    given = building.given_keywords(arguments)
    building.build(*building.declare(quantize.from_keywords, arguments.model.absolute(), given), Console())
    return 0
