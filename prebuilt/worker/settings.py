"""What the parent told this process as it started."""

import json
import os

from prebuilt.storage import typed
from prebuilt.tasks.startup import VARIABLE, Settings

SETTINGS = typed.parse(Settings, json.loads(os.environ.get(VARIABLE, "{}")), VARIABLE)
