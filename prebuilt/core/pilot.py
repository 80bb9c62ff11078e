"""The pilot rule: is a candidate as accurate and as fast as the released build?"""

import math
import random
from typing import NamedTuple

from prebuilt.core import agreement
from prebuilt.core.documents import Json, Number

RULE = 1
PASS, FAIL, MORE = "pass", "fail", "more samples needed"
MIN_SAMPLES = 30
RESAMPLES = 1000
SLOWDOWN = 1.10
ERROR_MARGIN = 0.25  # of the precision's default error bound
_RUN = {"ran_on": str, "milliseconds": [Number], "error": [(Number, None)]}
SHAPE = {"candidate": _RUN, "baseline?": _RUN, "budget_ms?": Number}


class Test(NamedTuple):
    name: str
    low: float
    mean: float
    high: float
    limit: float

    @property
    def result(self) -> str:
        return PASS if self.high <= self.limit else FAIL if self.low > self.limit else MORE

    def __str__(self) -> str:
        return f"{self.name}: {self.mean:.3g} (95%: {self.low:.3g} to {self.high:.3g}), limit {self.limit:.3g}"


class Outcome(NamedTuple):
    result: str
    tests: list[Test]
    reasons: list[str]

    def findings(self) -> list[str]:
        """Every test, then the reasons that are not one."""
        return list(dict.fromkeys([*map(str, self.tests), *self.reasons]))


def interval(values: list[float]) -> tuple[float, float, float]:
    """The mean within its 95% percentile-bootstrap interval. Seeded, so that anyone recomputes the same."""
    generator, count = random.Random(RULE), len(values)
    means = sorted(math.fsum(generator.choices(values, k=count)) / count for _ in range(RESAMPLES))
    return means[RESAMPLES // 40], math.fsum(values) / count, means[-1 - RESAMPLES // 40]


def is_rehearsal(receipt: Json) -> bool:
    return bool(receipt["samples"]["synthetic"] or not _on_target(receipt))


def _on_target(receipt: Json) -> bool:
    return all(receipt[side]["ran_on"] == "target" for side in ("candidate", "baseline") if side in receipt)


def judge(receipt: Json) -> Outcome:
    candidate, baseline, count = receipt["candidate"], receipt.get("baseline"), receipt["samples"]["count"]
    runs = [run for run in (candidate, baseline) if run]
    if not count or any(len(run[part]) != count for run in runs for part in ("milliseconds", "error")):
        return Outcome(FAIL, [], ["it lacks figures for some samples"])
    if any(time < 1e-9 for run in runs for time in run["milliseconds"]):
        return Outcome(FAIL, [], ["it holds a step time that is not positive"])
    if faults := agreement.faults(receipt):
        return Outcome(MORE if count < agreement.MIN_SAMPLES else FAIL, [], faults)

    tests = []
    if baseline and None not in baseline["error"] + candidate["error"]:
        added = [new - old for new, old in zip(candidate["error"], baseline["error"], strict=True)]
        margin = ERROR_MARGIN * agreement.DEFAULTS[receipt["precision"]]["error"]
        tests.append(Test("error added", *interval(added), margin))
    if _on_target(receipt) and baseline:
        ratios = [math.log(new / old) for new, old in zip(*(run["milliseconds"] for run in runs), strict=True)]
        low, mean, high = map(math.exp, interval(ratios))
        tests.append(Test("step time against the baseline", low, mean, high, SLOWDOWN))
    if _on_target(receipt) and "budget_ms" in receipt:
        tests.append(Test("step time in ms", *interval(candidate["milliseconds"]), receipt["budget_ms"]))

    if failed := [str(test) for test in tests if test.result == FAIL]:
        return Outcome(FAIL, tests, failed)
    reasons = [str(test) for test in tests if test.result == MORE]
    reasons += [f"it has {count} samples, and needs {MIN_SAMPLES}"] * (count < MIN_SAMPLES)
    reasons += ["synthetic samples only rehearse a pilot: use real ones"] * receipt["samples"]["synthetic"]
    reasons += ["times from CPU twins never count: run it on the device"] * (not _on_target(receipt))
    reasons += ["it has neither a baseline nor a latency budget"] * (not baseline and "budget_ms" not in receipt)
    return Outcome(MORE if reasons else PASS, tests, reasons)
