import json
import os
import pickle
from pathlib import Path

MODELS = Path(__file__).with_name("models")


def usbgpu_present():
    return "USBGPU" in os.environ


def input_devices(process):
    return json.loads((MODELS / "tg_input_devices.json").read_text())[process]["default"]


def load_whole(name):
    return pickle.loads((MODELS / name).read_bytes())


def load_chunks(name):
    count = int((MODELS / f"{name}.chunkmanifest").read_text())
    chunks = (MODELS / f"{name}.chunk{number:02}of{count:02}" for number in range(1, count + 1))
    return pickle.loads(b"".join(chunk.read_bytes() for chunk in chunks))
