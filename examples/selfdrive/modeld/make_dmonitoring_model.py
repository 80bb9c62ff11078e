"""Write an ONNX model with dmonitoring's inputs, outputs and slices. Its weights are random."""

import argparse
import base64
import pickle

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

PROBABILITIES = ("face", "left_eye", "right_eye", "sunglasses", "left_blink", "right_blink")
PROBABILITIES += ("using_phone", "sleep")
FEATURES = 512


def output_slices() -> dict[str, slice]:
    sizes = {}
    for side in ("lhd", "rhd"):
        sizes[f"face_descs_{side}"] = 12
        sizes.update({f"{name}_prob_{side}": 1 for name in PROBABILITIES})
    sizes.update(wheel_on_right=1, features=FEATURES)
    ends = np.cumsum(list(sizes.values())).tolist()
    return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


class Graph:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, value: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def layer(self, *shape: int) -> tuple[str, str]:
        weight = self.random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        bias = self.random.normal(0, 0.1, shape[0])
        return self.constant(weight.astype(np.float32)), self.constant(bias.astype(np.float32))

    def op(self, kind: str, *inputs: str, name: str = "", **attributes: object) -> str:
        name = name or f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def conv(self, x: str, before: int, after: int, size: int, stride: int = 1, group: int = 1) -> str:
        layer = self.layer(after, before // group, size, size)
        return self.op("Conv", x, *layer, strides=[stride] * 2, pads=[size // 2] * 4, group=group)


def make_model(seed: int = 0, stages: tuple[tuple[int, ...], ...] = ((), (), ())) -> onnx.ModelProto:
    """Each stage halves the image, then has a residual block for each inner width that it lists."""
    g = Graph(seed)
    x = g.op("Cast", "input_img", to=TensorProto.FLOAT)
    x = g.op("Sub", g.op("Div", x, g.constant(np.float32(128))), g.constant(np.float32(1)))
    x = g.op("Reshape", x, g.constant(np.array([1, 1, 960, 1440])))
    width = 16
    x = g.op("Relu", g.op("Conv", x, *g.layer(width, 1, 8, 8), strides=[8, 8]))
    for blocks in stages:
        x = g.op("Relu", g.conv(x, width, 2 * width, 3, stride=2))
        width *= 2
        for inner in blocks:
            y = g.op("Relu", g.conv(g.conv(x, width, width, 3, group=width), width, inner, 1))
            x = g.op("Add", x, g.op("Mul", g.conv(y, inner, width, 1), g.constant(np.float32(0.2))))
    x = g.op("Concat", g.op("Flatten", g.op("GlobalAveragePool", x)), "calib", axis=1)
    features = g.op("Tanh", g.op("Gemm", x, *g.layer(FEATURES, width + 3), transB=1))
    size = output_slices()["features"].stop
    heads = g.op("Gemm", features, *g.layer(size - FEATURES, FEATURES), transB=1)
    g.op("Concat", heads, features, axis=1, name="outputs")

    value = helper.make_tensor_value_info
    inputs = [
        value("input_img", TensorProto.UINT8, [1, 1440 * 960]),
        value("calib", TensorProto.FLOAT, [1, 3]),
    ]
    outputs = [value("outputs", TensorProto.FLOAT, [1, size])]
    graph = helper.make_graph(g.nodes, "dmonitoring", inputs, outputs, g.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    slices = base64.b64encode(pickle.dumps(output_slices(), protocol=4)).decode()
    helper.set_model_props(model, {"output_slices": slices, "model_checkpoint": f"random weights {seed}"})
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    onnx.save(make_model(arguments.seed), arguments.output)
