"""What running a pickle over samples gives. The verdict needs these types, so this module stays light."""

from typing import NamedTuple

from prebuilt.records.built import RanOn
from prebuilt.storage.typed import Label


class SliceFigures(NamedTuple):
    """One value for each sample. None stands for NaN or infinity, and for a cosine that says nothing."""

    error: list[float | None]
    cosine: list[float | None]
    change: list[float | None]
    reference_change: list[float | None]


class Measured(NamedTuple):
    slices: dict[Label, SliceFigures]
    error: list[float | None]  # each sample's largest
    milliseconds: list[float]
    ran_on: RanOn
