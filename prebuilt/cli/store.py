"""The local caches. Deleting them is safe, except that `replaced` holds copies of files that a build replaced."""

import argparse
import os

from prebuilt.storage import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("info", help="where they are, and their sizes and limits")
    collect = actions.add_parser("gc", help="delete the least recently used files until each fits its limit")
    collect.add_argument(
        "--max-mb", type=int, metavar="MIB", help="the limit of all together (default: $PREBUILT_CACHE_MB)"
    )


def run(arguments: argparse.Namespace) -> int:
    root, limit = cache.folder(), cache.limit()
    if arguments.action == "gc":
        freed = cache.evict(root, limit if arguments.max_mb is None else arguments.max_mb << 20)
        print(f"freed {freed / 2**20:.1f} MiB")
        return 0
    print(root)
    for area, share in cache.SHARES.items():
        sizes = [size for _, size, _ in cache.contents(os.path.join(root, area))]
        print(f"  {area:<9}{len(sizes):>7} files {sum(sizes) / 2**20:>9.1f} of {limit * share / 2**20:.0f} MiB")
    return 0
