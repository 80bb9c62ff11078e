import argparse
import pickle
from pathlib import Path

from openpilot.selfdrive.modeld.compile_modeld import size, warp

parser = argparse.ArgumentParser()
parser.add_argument("--camera-resolution", type=size, required=True)
parser.add_argument("--warp-to", type=size, required=True)
parser.add_argument("--output", type=Path, required=True)
arguments = parser.parse_args()
arguments.output.write_bytes(pickle.dumps(warp(arguments.camera_resolution, arguments.warp_to)))
