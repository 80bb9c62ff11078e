import numpy as np
from openpilot.common.transformations.camera import ROAD
from openpilot.selfdrive.modeld import helpers
from tinygrad import Tensor

PROCESS_NAME = "openpilot.selfdrive.modeld.dmonitoringmodeld"

device = helpers.input_devices(PROCESS_NAME)["DEV"]
slices = helpers.load_whole("dmonitoring_model_metadata.pkl")["output_slices"]
model = helpers.load_chunks("dmonitoring_model_tinygrad.pkl")
warp = helpers.load_whole(f"dm_warp_{ROAD.width}x{ROAD.height}_tinygrad.pkl")
frame = Tensor(np.full((ROAD.height, ROAD.width), 100, np.uint8), device=device)
print("awake", model(input_img=warp(frame)).numpy()[0, slices["awake"]].tolist())
