"""The agreement rule: from per-sample figures to pass or fail. docs/qualification.md explains the figures."""

import math
from fnmatch import fnmatchcase
from typing import NamedTuple

from prebuilt.core.documents import Json, Number
from prebuilt.core.errors import UsageError

RULE = 1
MIN_SAMPLES = 8
DEFAULTS = {
    "float32": {"cosine": 0.999, "error": 0.001},
    "float16": {"cosine": 0.999, "error": 0.01},
    "int8": {"cosine": 0.99, "error": 0.25},
}
_COLUMNS = ("error", "cosine", "change", "reference_change")
FIGURES_SHAPE = {str: {column: [(Number, None)] for column in _COLUMNS}}
Thresholds = dict[str, dict[str, float]]


class Row(NamedTuple):
    name: str
    error: float  # the worst of any sample
    cosine: float | None
    limits: dict[str, float]
    fault: str


def check_thresholds(given: object) -> Thresholds:
    def is_valid(limit: object, value: object) -> bool:
        low, high = {"cosine": (-1, 1), "error": (0, 1e6)}.get(str(limit), (1, 0))
        return isinstance(value, int | float) and low <= value <= high

    if not isinstance(given, dict) or not all(
        isinstance(name, str) and isinstance(limits, dict) and all(is_valid(*pair) for pair in limits.items())
        for name, limits in given.items()
    ):
        raise UsageError(f"thresholds must be like {{'face_prob_*': {{'error': 0.02, 'cosine': 0.99}}}}, not {given!r}")
    return given


def limits_for(name: str, thresholds: Thresholds, precision: str) -> dict[str, float]:
    """A slice's own name beats a pattern, and a longer pattern beats a shorter."""
    limits = dict(DEFAULTS[precision])
    for pattern in sorted(thresholds, key=lambda pattern: (pattern == name, len(pattern), pattern)):
        if pattern == name or fnmatchcase(name, pattern):
            limits |= thresholds[pattern]
    return limits


def rows(receipt: Json) -> list[Row]:
    """Worst first. Only the receipt's slices, thresholds, precision and count of samples are read."""
    figures, count = receipt["slices"], receipt["samples"]["count"]
    thresholds, precision = receipt["thresholds"], receipt["precision"]
    found = [_row(name, each, count, limits_for(name, thresholds, precision)) for name, each in figures.items()]
    return sorted(found, key=lambda row: (not row.fault, -row.error / (row.limits["error"] or 1e-30), row.name))


def _row(name: str, figures: Json, count: int, limits: dict[str, float]) -> Row:
    errors = figures["error"]
    if any(len(figures[column]) != count for column in _COLUMNS) or not count:
        return Row(name, math.inf, None, limits, f"it lacks figures for some of the {count} samples")
    if None in errors:
        return Row(name, math.inf, None, limits, f"NaN or infinity at sample {errors.index(None)}")
    error, cosine = max(errors), min((value for value in figures["cosine"] if value is not None), default=None)
    passing = {}
    if error > limits["error"]:
        passing["error"] = float(f"{error * 1.05:.2g}")
    if cosine is not None and cosine < limits["cosine"]:
        passing["cosine"] = math.floor(cosine * 1e4) / 1e4
    fault = f"would pass with {passing}" if passing else ""
    if not any(figures["change"]) and max(filter(None, figures["reference_change"]), default=0) > limits["error"] / 10:
        fault = "constant, where the reference varies"
    return Row(name, error, cosine, limits, fault)


def faults(receipt: Json) -> list[str]:
    figures, count, thresholds = receipt["slices"], receipt["samples"]["count"], receipt["thresholds"]
    if count < MIN_SAMPLES:
        return [f"agreement needs at least {MIN_SAMPLES} samples, and has {count}"]
    if not figures:
        return ["no output was compared"]
    if unmatched := [p for p in thresholds if not any(p == name or fnmatchcase(name, p) for name in figures)]:
        return [f"thresholds names {unmatched[0]!r}, and the slices are {', '.join(figures)}"]
    return [f"{row.name}: {row.fault}" for row in rows(receipt) if row.fault]


def table(found: list[Row]) -> str:
    width = max(len("slice"), *(len(printable(row.name)) for row in found))
    lines = [f"{'slice':<{width}}  {'error':>9}  {'limit':>6}  {'cosine':>9}  {'limit':>6}"]
    for name, error, cosine, limits, fault in found:
        shown = "-" if cosine is None else f"{cosine:.6f}"
        figures = f"{error:>9.3g}  {limits['error']:>6g}  {shown:>9}  {limits['cosine']:>6g}"
        lines.append(f"{printable(name):<{width}}  {figures}  {fault or 'ok'}")
    return "\n".join(lines)


def printable(name: str) -> str:
    """Names come from the model, and may hold terminal escapes."""
    return name if name.isprintable() else ascii(name)
