"""Compiles of a network of dmonitoring's size, with about 50 kernels."""

import importlib.util
import itertools
import os
import re
import runpy
import shutil
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.bench import BASELINES, HEADER, PYTHON, SCONS, Tree, medians, row

EXAMPLE = Path(__file__).parent.parent / "examples/selfdrive/modeld/make_dmonitoring_model.py"
STAGES = ((48, 64), (96, 128, 160), (256, 320, 384, 448, 512), (256, 320, 384, 448))
ROUNDS = 3
PICKLE = "models/m_tinygrad.pkl"


def model(seed: int, stages: tuple[tuple[int, ...], ...] = STAGES) -> bytes:
    return runpy.run_path(str(EXAMPLE))["make_model"](seed, stages).SerializeToString()


def run(scratch: Path) -> None:
    tree, seeds, shares = Tree(scratch / "compiles"), itertools.count(1), []
    tree.write("SConstruct", HEADER + "env.PrebuiltModel('models/m.onnx', profile=ARGUMENTS.get('profile', 'cpu'))")
    tree.write("models/m.onnx", model(0))
    capture = tree.timed(PYTHON, BASELINES / "capture.py", "models/m.onnx", "plain.pkl", CACHEDB=str(scratch / "db/db"))

    def first_plain() -> float:
        shutil.rmtree(scratch / "db", ignore_errors=True)
        return capture()

    def first() -> float:
        shutil.rmtree(tree.cache, ignore_errors=True)
        started, replay = time.perf_counter(), 0.0
        command = [SCONS, "--prebuilt=force"]
        with subprocess.Popen(command, cwd=tree.root, env=tree.variables, stdout=subprocess.PIPE, text=True) as scons:
            for line in scons.stdout:
                replay = time.perf_counter() if "set-up kernels included" in line else replay
        assert scons.returncode == 0
        shares.append((time.perf_counter() - replay) / (total := time.perf_counter() - started))
        return total

    def new_weights() -> float:
        tree.write("models/m.onnx", model(next(seeds)))
        return tree.timed(SCONS)()

    ours, plain = medians(ROUNDS, first, first_plain)
    figure = f"{ours:.1f} s, {ours / plain:.2f}x; replay check {statistics.median(shares):.0%}"
    row("first compile", figure, f"{plain:.1f} s to the pickle", "1.3x", ours <= 1.3 * plain)

    ours, plain = medians(ROUNDS, new_weights, capture)  # the baseline keeps tinygrad's own disk cache
    row(
        "rebuild, new weights",
        f"{ours:.1f} s, {plain / ours:.1f}x faster",
        f"{plain:.1f} s",
        "5x faster",
        plain >= 5 * ours,
    )

    ours, plain = map(float, tree.run(PYTHON, BASELINES / "step_time.py", PICKLE, "plain.pkl").split())
    row("step time", f"{ours * 1e3:.1f} ms", f"{plain * 1e3:.1f} ms", "no worse, within 2%", ours <= 1.02 * plain)

    source, ours, plain = (os.path.getsize(tree.root / name) / 1e6 for name in ("models/m.onnx", PICKLE, "plain.pkl"))
    limit = 1.15 * source + 0.5
    row(f"CPU pickle of a {source:.1f} MB model", f"{ours:.1f} MB", f"{plain:.1f} MB", f"{limit:.1f} MB", ours <= limit)

    tree.write("models/m.onnx", model(0, ((48, 72), *STAGES[1:])))
    seconds = tree.timed(SCONS)()
    kernels, lowered = re.search(r"(\d+) kernels; (\d+) lowered", tree.output).groups()
    figure = f"{seconds:.1f} s; {lowered} of {kernels} kernels lowered"
    row("rebuild, one block wider", figure, "all lowered", "its 2 kernels", int(lowered) <= 2)

    def switch_back() -> float:
        tree.write("models/m.onnx", model(next(seeds) % 2 + 1))
        seconds = tree.timed(SCONS)()
        assert "from the store" in tree.output
        return seconds

    (seconds,) = medians(5, switch_back)
    row("back to a branch built before", f"{seconds:.2f} s", "a full compile", "2 s", seconds < 2)

    if importlib.util.find_spec("tinymesa"):
        cross(tree)


def cross(tree: Tree) -> None:
    """The plain capture runs as a PrebuiltCommand, for the stand-in driver."""
    shutil.copy(BASELINES / "capture.py", tree.root)
    command = "env.PrebuiltCommand('plain/m.pkl', ['capture.py', 'models/m.onnx'], 'python3 $SOURCES $TARGET')"
    tree.write(
        "SConstruct", HEADER + f"env['PREBUILT_PROFILE'] = 'qcom-ir3'\nenv.PrebuiltModel('models/m.onnx')\n{command}"
    )
    tree.run(SCONS, "-j2", "--prebuilt-replace")
    ours, plain = (os.path.getsize(tree.root / name) / 1e6 for name in (PICKLE, "plain/m.pkl"))
    row("`qcom-ir3` pickle", f"{ours:.1f} MB", f"{plain:.1f} MB", "a fifth", ours <= plain / 5)
