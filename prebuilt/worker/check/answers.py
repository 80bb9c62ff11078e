"""The un-JITted model's answers to probes. The replay check asks for them, and a compile's process gives them.

So the check itself lowers nothing, and holds no weights but the pickle's.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from prebuilt.jobs.tasks.compiling import StagedModel
from prebuilt.samples.rows import Arrays
from prebuilt.worker.check import probes


def _path(model: StagedModel, probe: Arrays, part: str) -> Path:
    digest = hashlib.sha256(b"".join(array.tobytes() for array in probe.values())).hexdigest()
    return model.answers / f"{digest}.{part}"


def to(model: StagedModel, probe: Arrays) -> Arrays:
    """The un-JITted model's answer to a probe. Empty if there is none yet."""
    return next(iter(probes.load(_path(model, probe, "answer"), model.outputs)), {})


def ask(model: StagedModel, probe: Arrays) -> None:
    probes.save(_path(model, probe, "question"), [probe])


def questions(model: StagedModel) -> Iterator[Arrays]:
    """The probes that have no answer yet, the checked probe first."""
    asked = (probe for path in model.answers.glob("*.question") for probe in probes.load(path, list(model.interface)))
    return (probe for probe in (probes.checked(model), *asked) if not _path(model, probe, "answer").exists())


def give(model: StagedModel, probe: Arrays, answer: Arrays) -> None:
    probes.save(_path(model, probe, "answer"), [answer])
