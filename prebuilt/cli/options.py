"""Options that several subcommands share."""

from __future__ import annotations

import argparse
import os

from prebuilt.inputs import tinygrad_tree
from prebuilt.inputs.declaration import find_root


def add_tinygrad(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tinygrad", metavar="DIR", type=os.path.abspath, help="use this tinygrad, not the tree's own")


def add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", default=["."], metavar="PATH", help="folders or check files (default: .)")


def tinygrad_near(folder: str, chosen: str | None) -> str:
    """The package that was chosen, else the tree's, else the installed one."""
    root = find_root(os.path.abspath(folder))
    return tinygrad_tree.find_package(chosen or (root and os.path.join(root, tinygrad_tree.CHECKOUT)))
