"""The tasks that read samples, and run a model over them."""

from pathlib import Path
from typing import NamedTuple

from prebuilt.inputs import onnx
from prebuilt.inputs.sample_manifest import ArrayFiles
from prebuilt.jobs.tasks import Task
from prebuilt.jobs.tasks.measuring import Measured
from prebuilt.receipts.agreement import SliceFigures
from prebuilt.storage.typed import Label


class Stacks(NamedTuple):
    """Arrays by name, each with a row for every sample."""

    folder: Path
    arrays: ArrayFiles


class Prepare(NamedTuple):
    samples: str | None  # None for synthetic ones
    interface: dict[str, onnx.Value]
    source: Path | None  # the ONNX file
    scratch: Path
    model_digest: str | None  # with none, no reference outputs are worked out
    metadata: Path | None = None
    input_name: str | None = None


class Prepared(NamedTuple):
    inputs: Stacks
    reference: Stacks | None
    order: list[int]
    synthetic: bool


class Compute(NamedTuple):
    source: Path
    samples: Path
    destination: Path


class Compare(NamedTuple):
    source: Path
    prepared: Prepared
    actual: Stacks


class Outputs(NamedTuple):
    """What a metadata pickle would say of a model's outputs."""

    first: Label
    slices: dict[Label, list[int | None]]  # start, stop and step

    @property
    def cuts(self) -> dict[str, slice]:
        return {name: slice(*bounds) for name, bounds in self.slices.items()}


class Measure(NamedTuple):
    pickle: Path
    metadata: Path | Outputs
    prepared: Prepared
    repeats: int = 1
    is_baseline: bool = False  # it may be another model, whose outputs cannot be compared: then it is only timed
    within: Label = ""  # the JIT's place in the pickle


PREPARE = Task("worker.check.reference.prepare", Prepare, Prepared)
COMPUTE = Task("worker.check.reference.compute", Compute, Stacks)
COMPARE = Task("worker.check.reference.compare", Compare, dict[Label, SliceFigures])
MEASURE = Task("worker.check.measuring.measure", Measure, Measured)
