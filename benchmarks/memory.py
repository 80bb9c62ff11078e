"""Peak memory: with large files, with many models, and in the compile of a large one."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import onnx

from benchmarks.bench import HEADER, PREBUILT, PYTHON, SCONS, Options, Tree, row
from benchmarks.compiles import ALONE, ROUTES

MAKE_LARGE = "import os, sys\nwith open(sys.argv[1], 'wb') as f:\n  for _ in range(1024): f.write(os.urandom(1 << 20))"
MODELS = 200
WIDTH, LAYERS = 2048, 18  # 302 MB


def run(scratch: Path, options: Options) -> None:
    _large_file(scratch)
    _many_models(scratch, options)


def _large_file(scratch: Path) -> None:
    tree = Tree(scratch / "large")
    tree.write("make.py", MAKE_LARGE)
    rule = "env.PrebuiltCommand('models/large.bin', 'make.py', 'python3 $SOURCE $TARGET', chunk=True, tinygrad=False)"
    tree.write("SConstruct", HEADER + rule)
    commands = {
        "build and chunk": (SCONS,),
        "check": (PREBUILT, "verify", "--no-cache"),
        "package": (PREBUILT, "package", "--out", scratch / "large.tar.gz"),
    }
    for work, command in commands.items():
        peak = tree.peak_megabytes(*command)
        row(f"memory to {work} 1 GB", f"{peak:.0f} MB", "", "100 MB", peak < 100)


def _many_models(scratch: Path, options: Options) -> None:
    tree = Tree(scratch / "many")
    tree.add_tinygrad(options.tinygrad)
    tree.write("m.onnx", "weights")
    rule = "env.PrebuiltCommand(f'models/m{n}.bin', 'm.onnx', 'cp $SOURCE $TARGET')"
    tree.write("SConstruct", HEADER + f"Default([{rule} for n in range({MODELS})])")
    tree.run(SCONS, "-j2")
    (tree.root / "m.onnx").unlink()
    peak = tree.peak_megabytes(SCONS)
    row(f"memory of a no-op `scons`, {MODELS} packaged models", f"{peak:.0f} MB", "", "100 MB", peak < 100)


def large_compile(scratch: Path, options: Options) -> None:
    tree = Tree(scratch / "peak")
    tree.add_tinygrad(options.tinygrad)
    tree.write("models/m.onnx", model := _deep_model())
    shutil.copy(options.script, tree.root / "compile.py")
    alone = tree.peak_of_all(PYTHON, "compile.py", tree.root / "models/m.onnx", "plain.pkl", **ALONE)
    for route in ROUTES["script"], ROUTES["builtin"]:
        shutil.rmtree(tree.cache, ignore_errors=True)
        tree.write("SConstruct", HEADER + route.rule)
        ours = tree.peak_of_all(SCONS, "-j2")
        work = f"peak memory of all processes, {len(model) / 1e6:.0f} MB model, {route.name}"
        row(work, f"{ours:.0f} MB, {ours / alone:.2f}x", f"{alone:.0f} MB", "1.15x", ours <= 1.15 * alone)


def _deep_model() -> bytes:
    random, value, float32 = np.random.default_rng(0), onnx.helper.make_tensor_value_info, onnx.TensorProto.FLOAT
    names = ["x", *(f"v{layer}" for layer in range(LAYERS))]
    nodes, weights = [], []
    for before, after in itertools.pairwise(names):
        weight = random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
        weights.append(onnx.numpy_helper.from_array(weight, f"{after}_weight"))
        nodes.append(onnx.helper.make_node("MatMul", [before, weights[-1].name], [after]))
    first, last = (value(name, float32, [1, WIDTH]) for name in (names[0], names[-1]))
    graph = onnx.helper.make_graph(nodes, "deep", [first], [last], weights)
    versions = {"opset_imports": [onnx.helper.make_opsetid("", 17)], "ir_version": 9}
    return onnx.helper.make_model(graph, **versions).SerializeToString()
