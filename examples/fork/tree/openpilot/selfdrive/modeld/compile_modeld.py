"""One pickle holds the driving model, and a warp for each camera."""

import argparse
import pickle
from pathlib import Path

import numpy as np
from tinygrad import Tensor, TinyJit
from tinygrad.nn.onnx import OnnxRunner


def size(text):
    return tuple(map(int, text.split("x")))


def pixels(*shape):
    return Tensor(np.random.randint(0, 256, shape, np.uint8)).realize()


def captured(function, *shapes):
    jit = TinyJit(function)
    for _ in range(3):
        jit(*(pixels(*shape) for shape in shapes))
    return jit


def warp(camera, to):
    """Every few pixels of a frame, in one row."""

    def shrink(frame):
        return frame[:: camera[1] // to[1], :: camera[0] // to[0]].reshape(1, -1).contiguous().realize()

    return captured(shrink, camera[::-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-size", type=size, required=True)
    parser.add_argument("--camera-resolutions", type=size, nargs="+", required=True)
    parser.add_argument("--onnx", required=True)
    parser.add_argument("--frame-skip", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    model = OnnxRunner(arguments.onnx)

    def policy(history):
        """The model sees the oldest frame and the newest."""
        return model({"img": history[:1].cat(history[-1:], dim=1)})["outputs"].realize()

    width, height = arguments.model_size
    jits = {camera: warp(camera, arguments.model_size) for camera in arguments.camera_resolutions}
    jits["policy"] = captured(policy, (arguments.frame_skip + 1, width * height))
    arguments.output.write_bytes(pickle.dumps(jits))
