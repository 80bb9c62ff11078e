"""Make MODEL_int8.onnx with onnxruntime, gate it against the float model, and record it. Needs no account."""

import argparse
from pathlib import Path

from prebuilt.aihub import settings
from prebuilt.aihub.quantize import QuantizeJob
from prebuilt.cli import building
from prebuilt.jobs.console import Console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    building.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    declaration = building.declare(settings.for_quantize, arguments.model.absolute(), building.given_values(arguments))
    building.build(declaration, QuantizeJob, Console())
    return 0
