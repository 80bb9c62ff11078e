"""Where a build's model and tinygrad came from, for whoever reviews its record. Neither is in the key."""

import contextlib
import os

from prebuilt.errors import PrebuiltError
from prebuilt.inputs import onnx
from prebuilt.jobs.job import Job
from prebuilt.records import recipe
from prebuilt.records.built import Built
from prebuilt.records.observed import Observed
from prebuilt.storage import git

_LONGEST = 500


def with_origins(built: Built, job: Job, observed: Observed) -> Built:
    checkpoints = []
    for name in (*recipe.inputs(job.recipe), *observed.files):
        with contextlib.suppress(PrebuiltError):
            if name.endswith(".onnx"):
                checkpoints.append(onnx.properties(job.declaration.path(name)).get("model_checkpoint"))
    return built._replace(
        checkpoint=", ".join(filter(None, checkpoints))[:_LONGEST],
        tinygrad_commit=tinygrad_commit(job),
    )


def tinygrad_commit(job: Job) -> str:
    return git.commit(os.path.dirname(job.package)) if job.declaration.tinygrad and job.package else ""
