"""What speeds a host's script up, besides the kernel cache, changes nothing that the script computes or saves."""

import json
import re
import threading

import models
import numpy as np
import pytest
from onnx import TensorProto

from prebuilt.worker import cores

# compile.py MODEL OUTPUT CHANGE: makes the change between reading the model and running it.
RUNS_A_MODEL = """
import json, os, shutil, sys, tempfile
import numpy as np
from tinygrad import Tensor, TinyJit
try:
    from tinygrad.nn.onnx import OnnxRunner
except ImportError:
    from tinygrad.frontend.onnx import OnnxRunner

copy = shutil.copy(sys.argv[1], tempfile.mkdtemp(dir=os.environ["HOME"]))
runner = OnnxRunner(copy)
weights, early = runner.graph_values, []
scalars = {name: repr(each.numpy()) for name, each in weights.items() if name.startswith("scalar")}
exec(sys.argv[3])

def model(x):
    result = runner({"x": x})["y"]
    early.append(weights["half"].uop.base.realized is not None)
    return result

jit = TinyJit(model, prune=True)
answers = [jit(Tensor(np.full((1, 6), n, np.float32)).realize()).tolist() for n in range(3)]
if hasattr(jit.captured, "jit_cache"):
    kernels = [each.prg.p.src for each in jit.captured.jit_cache]
else:
    programs = [uop for uop in jit.captured.linear.toposort() if uop.op.name == "PROGRAM"]
    kernels = [(each.device, [uop.arg for uop in each.src if uop.op.name == "SOURCE"]) for each in programs]
with open(sys.argv[2], "w") as file:
    json.dump({"answers": answers, "kernels": kernels, "scalars": scalars, "is_early": early[0]}, file)
"""
CHANGES = {
    "none": "",
    "the file is removed": "os.remove(copy)",
    "a weight is replaced": "weights['bias'] = weights['bias'] * 2",
    "a weight is made from another": "weights['bias'] = weights['dense'][0]",
    "a weight is written to": "weights['bias'].realize().assign(weights['bias'] + 1).realize()",
    "a weight is read from elsewhere": "import pathlib; raw = Tensor(pathlib.Path(copy))[3:8].bitcast('int8'); "
    "weights['steps'] = raw.to(weights['bias'].device)",
}

# It adds 1 in place, so a part that ran twice or never would show.
RUNS_A_LARGE_KERNEL = """
import os, sys, threading
import numpy as np
from tinygrad import Context, Tensor
from prebuilt.worker import measuring

counts = Tensor(np.zeros(1 << 20, np.float32)).realize()
def step():
    counts.assign(counts + 1).realize()

exec(sys.argv[2])
with open(sys.argv[1], "w") as file:
    print(np.unique(counts.numpy()).tolist(), "shared" if threading.active_count() > 1 else "in turn", file=file)
"""

# compile.py OUTPUT CHANGE. Each kernel reads what other cores wrote just before, and so does the copy among them.
RUNS_A_CHAIN = """
import os, sys, threading
import numpy as np
from tinygrad import Tensor, TinyJit
from tinygrad.runtime.ops_cpu import CPUProgram

def turned(x, times):
    for _ in range(times):
        x = (x.T.flip(0) * 3 + 1).contiguous()
    return x

def read_after_each_kernel():
    launch = CPUProgram.__call__
    def reading(program, *buffers, **options):
        launch(program, *buffers, **options)
        program.dev.synchronize()
        seen.append(int(np.frombuffer(program.dev.allocator._as_buffer(buffers[0]), np.uint8).sum()))
    CPUProgram.__call__ = reading

seen = []
jit = TinyJit(lambda x: turned(turned(turned(x, 6).to("CPU:1"), 2).to("CPU"), 5).sum(0) + x.max())
inputs = [Tensor(np.arange(n, n + (1 << 20), dtype=np.int32).reshape(1024, 1024)).realize() for n in range(12)]
Tensor([1]).neg().realize()
exec(sys.argv[2])
with open(sys.argv[1], "w") as file:
    print([jit(x).tolist() for x in inputs], seen, file=file)
    print("shared" if threading.active_count() > 1 else "in turn", file=file)
"""

# compile.py OUTPUT. What the body prints is the output.
PRINTS = """
import contextlib, pickle, sys
import numpy as np
from tinygrad import Context, Tensor, TinyJit, dtypes
from tinygrad.device import Buffer

def numbers(start):
    return Tensor(np.arange(start, start + 16, dtype=np.int32).reshape(4, 4)).realize()

with open(sys.argv[1], "w") as file, contextlib.redirect_stdout(file):
{body}
"""
BODIES = {
    "a tensor that outlives the capture": """
    kept = []
    def layers(x):
        for _ in range(6):
            kept.append(x := (x.T * 3 + 1).contiguous())
        del kept[-6:-4], kept[-3:]
        return x
    jit = TinyJit(layers)
    for start in range(4):
        print(jit(numbers(start)).tolist(), kept[-1].tolist())
    """,
    "copies between the CPU and Python": """
    whole = numbers(0).uop.base.buffer
    part = whole.view(2, dtypes.int32, 8).ensure_allocated()
    part.copy_from(Buffer("PYTHON", 8, dtypes.uint8, opaque=memoryview(bytearray(b"abcdefgh"))))
    print(part.numpy(), pickle.loads(pickle.dumps(whole)).numpy())
    for unfit in (Buffer("PYTHON", 9, dtypes.uint8, preallocate=True), Buffer("PYTHON", 8, dtypes.uint8)):
        try:
            part.copy_from(unfit)
        except AssertionError as error:
            print(error)
    """,
    "who asked for a schedule": """
    import io, os
    with Context(DEBUG=1), contextlib.redirect_stdout(log := io.StringIO()):
        ((numbers(0) + 1).contiguous().T * 2).contiguous().realize()
    (line,) = (each for each in log.getvalue().splitlines() if each.startswith("scheduled"))
    print(os.path.basename(line))
    """,
    "a model's file is freed without a collection": """
    import gc, weakref
    from onnx import helper
    from tinygrad.nn.onnx import OnnxRunner
    gc.disable()
    model = helper.make_model(helper.make_graph([], "empty", [], []))
    source = Tensor(model.SerializeToString())
    OnnxRunner(source)
    kept = weakref.ref(source)
    del source
    print(kept() is None)
    """,
    "kernels that tinygrad validates": """
    with Context(VALIDATE_WITH_CPU=1):
        print(((numbers(0) + 1).contiguous().T * 2).contiguous().sum(0).tolist())
    """,
}
FORKS = "step(); pid = os.fork(); pid or (step(), os._exit(0)); os.waitpid(pid, 0)"


def several_kinds_of_weights(flags):
    """An odd number of one-byte flags leaves the weights after them unaligned in the file."""
    random = np.random.default_rng(0)
    weights = {
        "flags": np.ones(flags, bool),
        "first": np.int64([0]),
        "dense": random.normal(size=(6, 5)).astype(np.float32),
        "bias": random.normal(size=5).astype(np.float32),
        "half": random.normal(size=(1, 5)).astype(np.float16),
        "steps": np.arange(-2, 3, dtype=np.int8),
        "shape": np.int64([5, 1]),
        "scalar": np.float32(0.5),
        "scalar zero": np.float32(-0.0),
        "scalar half": np.float16(0.1),
        "scalar double": np.float64(1e-300),
        "scalar long": np.int64(-(2**60) - 1),
        "scalar byte": np.uint8(200),
        "scalar flag": np.bool_(True),
    }
    nodes = [
        ("Gemm", "x dense bias", "a"),
        ("Cast", "half", "wide", {"to": TensorProto.FLOAT}),
        ("Cast", "steps", "floats", {"to": TensorProto.FLOAT}),
        ("Sum", "a wide floats", "b"),
        ("Gather", "flags first", "flag"),
        ("Where", "flag b scalar", "c"),
        ("Reshape", "c shape", "y"),
    ]
    return models.graph(nodes, {"x": (TensorProto.FLOAT, [1, 6])}, {"y": (TensorProto.FLOAT, [5, 1])}, weights)


def run_alone(tree, *arguments):
    plain = {"DEV": "CPU", "CC": models.clang(tree), "PARALLEL": "0", "PYTHONPATH": "tinygrad_repo"}
    tree.run(tree.python, "compile.py", *arguments, **plain)


def loads_weights_early(tree, change, flags=1):
    """Either way, the script must get the answers and the kernels that it would alone."""
    tree.write("m.onnx", several_kinds_of_weights(flags))
    tree.write("compile.py", RUNS_A_MODEL)
    command = f'python3 $SOURCES $TARGET "{change}"'
    tree.declare(f"env.PrebuiltCommand('models/m.json', ['compile.py', 'm.onnx'], {command!r})")
    tree.scons()
    run_alone(tree, "m.onnx", "alone.json", change)
    # Before 0.14 a script alone numbers kernels of one name.
    texts = (re.sub(r"(?<=\d)n\d+\b", "", (tree / name).read_text()) for name in ("models/m.json", "alone.json"))
    ours, alone = map(json.loads, texts)
    assert ours["answers"] == alone["answers"] and ours["kernels"] == alone["kernels"] != []
    assert ours["scalars"] == alone["scalars"] and len(alone["scalars"]) == 7
    assert not alone["is_early"]
    return ours["is_early"]


@pytest.mark.parametrize(
    "name", [name if name == "none" else pytest.param(name, marks=pytest.mark.slow) for name in CHANGES]
)
def test_weights_that_are_copied_straight_from_the_file_are_those_that_tinygrad_would_read(tree, name):
    assert loads_weights_early(tree, CHANGES[name])


@pytest.mark.slow
def test_a_large_models_weights_are_left_to_tinygrad_since_workers_would_keep_a_copy(tree):
    assert not loads_weights_early(tree, "", flags=65 << 20)


@pytest.mark.matrix
@pytest.mark.parametrize(("version", "is_early"), [("0.11.0", False), ("0.12.0", True), ("0.13.0", True)])
def test_the_same_on_an_older_tinygrad(tree, version, is_early):
    tree.released_tinygrad(version)
    assert loads_weights_early(tree, "") == is_early


@pytest.mark.slow
@pytest.mark.skipif(cores.available() < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("use", "jobs", "outcome"),
    [
        ("step(); step()", "-j2", "[2.0] shared"),
        (FORKS, "-j2", "[2.0] shared"),  # tinygrad's CPU memory is shared with a fork
        ("step()", "-j1", "[1.0] in turn"),
        ("measuring.Clock(3).time(step)", "-j2", "[3.0] in turn"),
        ("Context(DEBUG=2).__enter__(); step()", "-j2", "[1.0] in turn"),
        ("os.environ['ASSERT_MIN_STEP_TIME'] = '5'; step()", "-j2", "[1.0] in turn"),
    ],
)
def test_a_cpu_kernel_runs_on_several_cores_unless_it_is_being_timed(tree, use, jobs, outcome):
    tree.write("compile.py", RUNS_A_LARGE_KERNEL)
    command = f'python3 $SOURCE $TARGET "{use}"'
    tree.declare(f"env.PrebuiltCommand('models/m.txt', 'compile.py', {command!r})")
    tree.scons(jobs)
    assert (tree / "models/m.txt").read_text() == f"{outcome}\n"


@pytest.mark.slow
@pytest.mark.skipif(cores.available() < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("change", "manner"),
    [
        ("", "shared"),
        ("read_after_each_kernel()", "shared"),
        ("os.environ['CC'] = '/no/clang'", "in turn"),  # tinygrad keeps the one that it has used
    ],
)
def test_a_jits_cpu_kernels_give_what_they_do_on_one_core(tree, change, manner):
    tree.write("compile.py", RUNS_A_CHAIN)
    command = f'python3 $SOURCE $TARGET "{change}"'
    tree.declare(f"env.PrebuiltCommand('models/m.txt', 'compile.py', {command!r})")
    tree.scons("-j2", PREBUILT_CACHE=str(tree.home / "cold"))  # the shared one may hold our queue, compiled
    run_alone(tree, "alone.txt", change)
    answers, _ = (tree / "alone.txt").read_text().splitlines()
    assert (tree / "models/m.txt").read_text().splitlines() == [answers, manner]


@pytest.mark.slow
@pytest.mark.parametrize("name", BODIES)
def test_a_script_prints_what_it_would_alone(tree, name):
    tree.write("compile.py", PRINTS.format(body=BODIES[name]))
    tree.declare("env.PrebuiltCommand('models/m.txt', 'compile.py', 'python3 $SOURCE $TARGET')")
    tree.scons("-j2")
    run_alone(tree, "alone.txt")
    assert (tree / "models/m.txt").read_text() == (tree / "alone.txt").read_text() != ""


def test_shares_run_at_the_same_time():
    meeting, met = threading.Barrier(3, timeout=60), []
    cores.run([lambda: met.append(meeting.wait())] * 3)
    assert sorted(met) == [0, 1, 2]


def test_each_share_runs_once_though_a_thread_fails_to_start(monkeypatch):
    pool, offered, ran = cores._pool(0), [], []

    def queue_and_fail(share):
        offered.append(share)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(pool, "submit", queue_and_fail)
    monkeypatch.setattr(cores, "_pool", lambda _: pool)
    cores.run([lambda number=number: ran.append(number) for number in range(3)])
    offered[0]()  # an earlier thread comes to it
    assert ran == [0, 1, 2]
