"""set_up.py FOLDER: make a git repository that is laid out like openpilot of mid 2026, with toy models.

It has not been switched to scons-prebuilt: docs/switching.md does that.
"""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

IGNORED = "*.pkl*\n__pycache__/\n.sconsign*\nbuild/\nopenpilot/selfdrive/modeld/models/tg_input_devices.json\n"


def toy_model(image: str, seed: int) -> onnx.ModelProto:
    """One dense layer over 128 pixels."""
    weights = np.random.default_rng(seed).normal(0, 0.001, (128, 8)).astype(np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("Cast", [image], ["pixels"], to=TensorProto.FLOAT),
            helper.make_node("MatMul", ["pixels", "weights"], ["outputs"]),
        ],
        "toy",
        [helper.make_tensor_value_info(image, TensorProto.UINT8, [1, 128])],
        [helper.make_tensor_value_info("outputs", TensorProto.FLOAT, [1, 8])],
        [numpy_helper.from_array(weights, "weights")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, {"model_checkpoint": f"toy-{seed}"})
    return model


def set_up(root: Path) -> None:
    tinygrad = Path(importlib.util.find_spec("tinygrad").origin).parent
    for source, destination in ((Path(__file__).with_name("tree"), root), (tinygrad, root / "tinygrad_repo/tinygrad")):
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    (root / "tinygrad").symlink_to("tinygrad_repo/tinygrad")
    (root / ".gitignore").write_text(IGNORED)
    (models := root / "openpilot/selfdrive/modeld/models").mkdir()
    inputs = {"driving_supercombo": "img", "big_driving_supercombo": "img", "dmonitoring_model": "input_img"}
    for seed, (name, image) in enumerate(inputs.items()):
        onnx.save(toy_model(image, seed), models / f"{name}.onnx")
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-q", "-m", "Before the switch"]):
        subprocess.run(["git", *command], cwd=root, check=True)


if __name__ == "__main__":
    if len(sys.argv) != 2 or any(Path(sys.argv[1]).glob("*")):
        sys.exit("usage: set_up.py FOLDER, which is new or empty")
    set_up(Path(sys.argv[1]))
