"""What running a pickle over samples gives."""

from typing import NamedTuple

from prebuilt.receipts.agreement import SliceFigures
from prebuilt.records.built import Place, RanOn
from prebuilt.storage.typed import Label


class Input(NamedTuple):
    """A tensor argument of a JIT. `size` counts the values of its whole buffer, of which `shape` may be a part."""

    name: Label
    shape: tuple[int, ...]
    size: int
    dtype: str  # as numpy names it
    device: str


class ModelStep(NamedTuple):
    """A saved JIT that runs a model."""

    place: Place
    inputs: tuple[Input, ...]


class Measured(NamedTuple):
    slices: dict[Label, SliceFigures]
    error: list[float | None]  # each sample's largest
    milliseconds: list[float]
    ran_on: RanOn
    twins: tuple[Label, ...] = ()  # the kernels that the emulator could not run
    cores: tuple[str, ...] = ()  # each set of CPU cores that it had, as in "0-3"
    steps: tuple[ModelStep, ...] = ()  # the JITs in which a command's models lie
