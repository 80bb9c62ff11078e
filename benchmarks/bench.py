"""A scratch tree, and a way to time commands against each other."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import psutil
import tinygrad

from prebuilt.loading import toolchain

BASELINES = Path(__file__).parent / "baselines"
PYTHON = sys.executable
SCONS, PREBUILT = (str(Path(PYTHON).with_name(name)) for name in ("scons", "prebuilt"))
HEADER = "import prebuilt\nenv = Environment(tools=[prebuilt.generate])\n"
CHECKOUT_FILES, CHECKOUT_BYTES = 1574, 45_000_000  # as tinygrad's repository has


class Options(NamedTuple):
    rounds: int | None = None  # in place of each row's own number
    model: Path | None = None  # in place of the generated network
    script: Path = BASELINES / "host_script.py"
    tinygrad: Path = Path(tinygrad.__file__).parent


class Tree:
    def __init__(self, root: Path) -> None:
        self.root, self.cache = root, root.with_name(f"{root.name}-cache")
        root.mkdir(parents=True)
        clang = toolchain.find_clang(os.environ["PATH"], str(root.parent))
        self.variables = {"PATH": os.environ["PATH"], "PREBUILT_CACHE": str(self.cache), "CC": clang.path, "DEV": "CPU"}

    def write(self, name: str, content: str | bytes) -> None:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def add_tinygrad(self, source: Path, times: int = 1) -> None:
        """The real package, and filler for the rest of its repository."""
        package = self.root / "tinygrad_repo/tinygrad"
        shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
        sizes = [path.stat().st_size for path in package.rglob("*") if path.is_file()]
        for index in range((times - 1) * len(sizes)):
            self.write(f"tinygrad_repo/tinygrad/more{index // 20}/f{index}.py", f"# {index}\n" * 500)
        count = CHECKOUT_FILES - len(sizes)
        for index in range(count):
            self.write(
                f"tinygrad_repo/extra/d{index // 12}/f{index}.py", b"#" * ((CHECKOUT_BYTES - sum(sizes)) // count)
            )

    def run(self, *command: object, **variables: str) -> str:
        result = subprocess.run(
            list(map(str, command)), cwd=self.root, env=self.variables | variables, capture_output=True, text=True
        )
        if result.returncode:
            raise SystemExit(f"{command} failed:\n{result.stdout}{result.stderr}")
        return result.stdout

    def timed(self, *command: object, **variables: str) -> Callable[[], float]:
        def measure() -> float:
            started = time.perf_counter()
            self.output = self.run(*command, **variables)
            return time.perf_counter() - started

        return measure

    def peak_megabytes(self, *command: object) -> float:
        script = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL); "
        script += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        return int(self.run(PYTHON, "-c", script, *command)) / (1e6 if sys.platform == "darwin" else 1e3)

    def peak_of_all(self, *command: object, **variables: str) -> float:
        """Megabytes, over all of a command's processes at one moment. A page that several share counts once."""
        peak, words = 0, list(map(str, command))
        with psutil.Popen(words, cwd=self.root, env=self.variables | variables, stdout=subprocess.DEVNULL) as first:
            while first.poll() is None:
                with contextlib.suppress(psutil.Error):  # one has just ended
                    sizes = [each.memory_full_info() for each in (first, *first.children(recursive=True))]
                    peak = max(peak, sum(getattr(size, "pss", size.uss) for size in sizes))
                time.sleep(0.01)
            if first.returncode:
                raise SystemExit(f"{command} failed")
        return peak / 1e6


def medians(rounds: int, *measures: Callable[[], float]) -> list[float]:
    """Interleaved, so that a machine that drifts treats all alike."""
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def dense_model(megabytes: float) -> bytes:
    weight = np.random.default_rng(0).random((256, int(megabytes * 1e6 / 1024)), dtype=np.float32)
    value = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMul", ["x", "w"], ["y"])],
        "dense",
        [value("x", onnx.TensorProto.FLOAT, [1, 256])],
        [value("y", onnx.TensorProto.FLOAT, [1, weight.shape[1]])],
        [onnx.numpy_helper.from_array(weight, "w")],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]).SerializeToString()


def row(work: str, ours: str, baseline: str, target: str = "", met: bool = False) -> None:
    verdict = ("yes" if met else "NO") if target else ""
    print(f"| {work} | {ours} | {baseline} | {target} | {verdict} |", flush=True)
