"""What the parent told this process as it started."""

import json
import os

from prebuilt.jobs.tasks.startup import VARIABLE, Settings
from prebuilt.storage import typed

SETTINGS = typed.parse(Settings, json.loads(os.environ.get(VARIABLE, "{}")), VARIABLE)
