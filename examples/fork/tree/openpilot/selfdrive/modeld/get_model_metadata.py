import pickle
import sys
from pathlib import Path

metadata = {
    "model_checkpoint": None,
    "input_shapes": {"input_img": (1, 128)},
    "output_shapes": {"outputs": (1, 8)},
    "output_slices": {"face": slice(0, 6), "awake": slice(6, 8)},
}
Path(sys.argv[1].removesuffix(".onnx") + "_metadata.pkl").write_bytes(pickle.dumps(metadata))
