"""What it costs to find that nothing needs doing."""

import shutil
import time
from pathlib import Path

from benchmarks.bench import BASELINES, HEADER, PREBUILT, PYTHON, SCONS, Options, Tree, dense_model, medians, row

SIZES = (7, 16, 47, 61)
OBSERVED_FILES = 20_000
EVERY_FILE_A_NODE = f"""
import glob, os
Decider('MD5-timestamp')
env = Environment(tools=[])
tinygrad = [path for path in glob.glob('tinygrad_repo/**', recursive=True) if os.path.isfile(path)]
for size in {SIZES}:
    env.Command(f'old/m{{size}}.pkl', [f'm{{size}}/m.onnx', *tinygrad], Touch('$TARGET'))
"""
ONE_PASS = """
import hashlib, sys
for path in sys.argv[1:]:
    with open(path, "rb") as file:
        hashlib.file_digest(file, "sha256")
"""
LOAD = """
import hashlib, pathlib, pickle, sys, time, tracemalloc
sys.path.insert(0, "tinygrad_repo")
import numpy, tinygrad
tinygrad.Device.default
sources = [path for path in pathlib.Path("tinygrad_repo/tinygrad").rglob("*.py")]
path = "m61/m_tinygrad.pkl"
if sys.argv[2:]:
    tracemalloc.start()
started = time.perf_counter()
if sys.argv[1] == "ours":
    import prebuilt
    prebuilt.load(path)
else:
    for each in (path, *sources):
        with open(each, "rb") as file:
            hashlib.file_digest(file, "sha256")
    pickle.load(open(path, "rb"))
print(tracemalloc.get_traced_memory()[1] / 1e6 if sys.argv[2:] else time.perf_counter() - started)
"""


def settle(tree: Tree, *commands: tuple[object, ...]) -> None:
    time.sleep(2.1)  # digests of younger files are not remembered
    for command in commands * 2:
        tree.run(*command)


def run(scratch: Path, options: Options) -> None:
    rounds = options.rounds or 21
    tree = Tree(scratch / "checks")
    tree.add_tinygrad(options.tinygrad)
    tree.write("get_model_metadata.py", "# only the old signature reads this\n")
    for size in SIZES:
        tree.write(f"m{size}/m.onnx", dense_model(size))
    tree.write("SConstruct", HEADER + f"Default([env.PrebuiltModel(f'm{{size}}/m.onnx') for size in {SIZES}])")
    tree.write("empty/SConstruct", "")
    tree.write("old.scons", "SConsignFile('.old')\nDefault('old')" + EVERY_FILE_A_NODE)
    tree.run(SCONS, "-j2")
    commands = [(SCONS, "-Q"), (SCONS, "-Q", "-C", "empty"), (SCONS, "-Q", "-f", "old.scons")]
    settle(tree, *commands, (PREBUILT, "verify", "m7"))

    idle, bare_scons, every_file = (tree.timed(*command) for command in commands)
    ours, empty = medians(options.rounds or 101, idle, bare_scons)  # many, since they differ by some 20 ms
    (old,) = medians(rounds, every_file)  # apart: it slows whichever run follows it
    baseline = f"empty {empty:.3f} s; every file a node {old / empty:.1f}x"
    row("no-op `scons`, four models", f"{ours:.3f} s, {ours / empty:.2f}x", baseline, "1.3x", ours <= 1.3 * empty)

    old_rule = tree.timed(PYTHON, BASELINES / "old_rule.py", "m7", "m", "DEV=CPU")
    ours, old, bare = medians(rounds, tree.timed(PREBUILT, "verify", "m7"), old_rule, tree.timed(PYTHON, "-c", ""))
    baseline = f"old rule {old:.3f} s; Python alone {bare:.3f} s"
    row("`verify`, warm, one model", f"{ours:.3f} s, {old / ours:.1f}x faster", baseline)

    read = [*tree.root.glob("m*/m[._]*"), *(tree.root / "tinygrad_repo/tinygrad").rglob("*.py")]
    cold, one_pass = tree.timed(PREBUILT, "verify", "--no-cache"), tree.timed(PYTHON, "-c", ONE_PASS, *read)
    ours, once = medians(rounds, cold, one_pass)
    baseline = f"one SHA-256 pass {once:.3f} s"
    row("`verify --no-cache`, four models", f"{ours:.3f} s, {ours / once:.2f}x", baseline, "1.1x", ours <= 1.1 * once)

    def load(*arguments: str) -> float:
        return float(tree.run(PYTHON, "-c", LOAD, *arguments))

    ours, plain = medians(options.rounds or 7, lambda: load("ours"), lambda: load("plain"))
    baseline = f"`pickle.load` and hashing {plain:.3f} s"
    row("`prebuilt.load`, 61 MB", f"{ours:.3f} s", baseline, "+50 ms", ours <= plain + 0.05)
    ours, plain = load("ours", "memory"), load("plain", "memory")
    size = (tree.root / "m61/m_tinygrad.pkl").stat().st_size / 1e6
    row("its peak allocation", f"{ours:.0f} MB", f"{plain:.0f} MB", "+1 copy", ours <= plain + 1.02 * size)


def many_observed(scratch: Path, options: Options) -> None:
    tree = Tree(scratch / "observed")
    for index in range(OBSERVED_FILES):
        tree.write(f"data/d{index // 200}/f{index}", str(index))
    tree.write("read.py", "import glob\nprint(sum(len(open(path).read()) for path in glob.glob('data/*/*')))")
    rule = "env.PrebuiltCommand('models/m.txt', 'read.py', 'python3 $SOURCE > $TARGET', tinygrad=False)"
    tree.write("SConstruct", HEADER + f"Default({rule})")
    tree.run(SCONS)
    time.sleep(2.1)

    def first(*command: object) -> float:
        """As in a new clone: no digest is remembered, and SCons has no signatures."""
        shutil.rmtree(tree.cache / "stat", ignore_errors=True)
        (tree.root / ".sconsign.dblite").unlink(missing_ok=True)
        return tree.timed(*command)()

    ours, verify = medians(options.rounds or 5, lambda: first(SCONS, "-Q"), lambda: first(PREBUILT, "verify"))
    figure = f"{ours:.2f} s, {ours / verify:.2f}x; {tree.peak_megabytes(SCONS, '-Q'):.0f} MB"
    baseline = f"`verify` {verify:.2f} s; {tree.peak_megabytes(PREBUILT, 'verify'):.0f} MB"
    row(f"first no-op `scons`, {OBSERVED_FILES:,} observed files", figure, baseline, "1.5x", ours <= 1.5 * verify)


def scaling(scratch: Path, options: Options) -> None:
    trees = []
    for times in (1, 10):
        trees.append(tree := Tree(scratch / f"times{times}"))
        tree.add_tinygrad(options.tinygrad, times)
        tree.write("source", "weights")
        rule = "env.PrebuiltCommand(f'models/m{n}.bin', 'source', 'cp $SOURCE $TARGET')"
        tree.write("SConstruct", HEADER + f"Default([{rule} for n in range({4 * times})])")
        tree.run(SCONS, "-j2")
        settle(tree, (SCONS,), (PREBUILT, "verify"))
    for work, command in (("no-op `scons`", (SCONS, "-Q")), ("`verify`", (PREBUILT, "verify"))):
        small, large = medians(options.rounds or 7, *(tree.timed(*command) for tree in trees))
        figure = f"{large:.3f} s, {large / small:.1f}x"
        row(f"{work}, 10x the records and files", figure, f"{small:.3f} s", "10x", large <= 10 * small)
