import numpy as np
from openpilot.common.transformations.camera import ROAD
from openpilot.selfdrive.modeld import helpers
from openpilot.selfdrive.modeld.constants import ModelConstants
from tinygrad import Tensor

PROCESS_NAME = "openpilot.selfdrive.modeld.modeld"

device = helpers.input_devices(PROCESS_NAME)["WARP_DEV"]
jits = helpers.load_chunks("driving_tinygrad.pkl")
history = []
for brightness in range(ModelConstants.MODEL_RUN_FREQ // ModelConstants.MODEL_CONTEXT_FREQ + 1):
    frame = Tensor(np.full((ROAD.height, ROAD.width), 50 * brightness, np.uint8), device=device)
    history.append(jits[ROAD.width, ROAD.height](frame).numpy().copy())
print("plan", jits["policy"](Tensor(np.concatenate(history), device=device)).numpy()[0].tolist())
