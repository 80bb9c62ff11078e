"""The per-sample figures that the agreement rule judges."""

import numpy as np

from prebuilt.errors import PrebuiltError
from prebuilt.receipts.agreement import SliceFigures
from prebuilt.samples.rows import Array, Arrays
from prebuilt.storage.typed import MAX_NUMBER

_COSINE_FROM = 4  # the cosine of fewer values says little


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values * values)))


def _rounded(value: float | np.floating, digits: int = 4) -> float | None:
    return float(f"{min(float(value), MAX_NUMBER):.{digits}g}") if np.isfinite(value) else None


class Figures:
    """Takes the samples one by one. `slices` cut the first output, flattened."""

    def __init__(self, slices: dict[str, slice]) -> None:
        self.slices = slices
        self.columns: dict[str, SliceFigures] = {}
        self.worst: list[float | None] = []  # each sample's largest error
        self._previous: dict[str, tuple[Array, Array]] = {}

    def add(self, actual: Arrays, reference: Arrays) -> None:
        errors = []
        for index, (output, values) in enumerate(actual.items()):
            if output not in reference or values.size != reference[output].size:
                expected = reference[output].shape if output in reference else "no such output"
                raise PrebuiltError(
                    f"its output {output} has the shape {values.shape}, and the reference has {expected}"
                )
            ours, theirs = (array.astype(np.float64).ravel() for array in (values, reference[output]))
            meant = np.isinf(theirs) & (ours == theirs)  # an infinity that both have is no error
            ours[meant] = theirs[meant] = 0
            cuts = dict(self.slices) if index == 0 else {}
            if not (output in cuts and theirs[cuts[output]].size == theirs.size):
                cuts[f"{output} (whole)" if output in self.slices else output] = slice(None)
            with np.errstate(all="ignore"):
                for name, cut in cuts.items():
                    if not theirs[cut].size or max(cut.start or 0, cut.stop or 0) > theirs.size:
                        raise PrebuiltError(f"the slice {name} is missing: {cut} lies outside {theirs.size} values")
                    errors.append(self._measure(name, ours[cut], theirs[cut], min(1, _rms(theirs))))
        self.worst.append(None if None in errors else max(filter(None, errors), default=0.0))

    def _measure(self, name: str, ours: Array, theirs: Array, floor: float) -> float | None:
        # The floor keeps rounding noise around zero from counting. It is at most 1, so that large
        # features elsewhere in the output cannot excuse a wrong probability.
        size = _rms(theirs)
        scale = np.abs(theirs) + max(size, floor, 1e-12)
        error = _rounded(np.max(np.abs(ours - theirs) / scale))
        cosine = None
        if theirs.size >= _COSINE_FROM and size > floor / 10:
            cosine = _rounded(np.mean(ours * theirs) / (_rms(ours) * size or 1), 7)
        before = self._previous.get(name, (ours, theirs))
        self._previous[name] = ours, theirs
        change, reference_change = (
            _rounded(np.max(np.abs(now - then) / scale), 2) for now, then in zip((ours, theirs), before, strict=True)
        )
        columns = self.columns.setdefault(name, SliceFigures([], [], [], []))
        for column, value in zip(columns, (error, cosine, change, reference_change), strict=True):
            column.append(value)
        return error
