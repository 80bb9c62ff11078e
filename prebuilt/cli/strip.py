"""Make a release in place: verify every build under PATH, then delete their ONNX sources."""

import argparse
import os

from prebuilt.children.console import Console
from prebuilt.cli import options
from prebuilt.release import gate
from prebuilt.release.strip import strip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_release_gate(parser)
    parser.add_argument("--dry-run", action="store_true", help="say what would go")


def run(arguments: argparse.Namespace) -> int:
    console, base = Console(), os.path.realpath(arguments.path)
    required = gate.Requirements(arguments.production, options.required_flags(arguments), sources=False)
    assessments = gate.assess_for_release(arguments.path, required, arguments.scons_arg, settle=not arguments.dry_run)
    strip(assessments, base, arguments.dry_run, console.say, console.warn)
    return 0
