"""What an idle scons costs in the toy fork, before and after `prebuilt init --write`."""

import shutil
from pathlib import Path

from benchmarks.bench import PREBUILT, PYTHON, SCONS, Options, Tree, medians, row
from benchmarks.checks import settle

SET_UP = Path(__file__).parent.parent / "examples/fork/set_up.py"


def _fork(root: Path, options: Options) -> Tree:
    tree = Tree(root)
    identity = {f"GIT_{who}_{what}": "bench" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    tree.variables["PATH"] = f"{Path(PYTHON).parent}:{tree.variables['PATH']}"
    tree.run(PYTHON, SET_UP, ".", **identity)
    shutil.rmtree(root / "tinygrad_repo/tinygrad")
    tree.add_tinygrad(options.tinygrad)
    return tree


def run(scratch: Path, options: Options) -> None:
    stock, switched = (_fork(scratch / name, options) for name in ("stock", "switched"))
    switched.run(PREBUILT, "init", "--write", "--flags=DEV=QCOM:IR3")
    for tree in (stock, switched):
        tree.run(SCONS, "-Q")
        settle(tree, (SCONS, "-Q"))
    after, before = medians(options.rounds or 21, switched.timed(SCONS, "-Q"), stock.timed(SCONS, "-Q"))
    if not all("is up to date" in tree.output for tree in (stock, switched)):
        raise SystemExit(f"scons was not idle:\n{stock.output}{switched.output}")
    work = "idle `scons` in a switched fork"
    row(work, f"{after * 1000:.0f} ms", f"{before * 1000:.0f} ms before the switch", "no longer", after <= before)
