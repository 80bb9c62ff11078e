"""Puts the Maker under tinygrad's scheduler. Before 0.13 that is not a function of the graph alone, and is left."""

import functools
import sys
from typing import Any

from prebuilt.worker.inject.kernel_cache.maker import Maker, Method


def hook(maker: Maker, schedule: Any) -> None:
    if not all(hasattr(schedule, name) for name in ("pm_schedule", "lower_sink_to_linear", "schedule_cache")):
        return
    rewrite = schedule.pm_schedule.rewrite
    method = Method("schedule", functools.partial(_schedule_afresh, schedule))
    maker.know(method)

    def cached(uop: Any, *context: Any) -> Any:
        is_function = uop.op.name == "SINK" and not isinstance(uop.arg, schedule.KernelInfo)
        is_new = is_function and schedule.SCACHE and uop.key not in schedule.schedule_cache
        if is_new and (linear := maker.get(method, uop)) is not None:
            schedule.schedule_cache[uop.key] = linear
        return rewrite(uop, *context)

    schedule.pm_schedule.rewrite = cached


def _schedule_afresh(schedule: Any, function: Any) -> Any:
    with sys.modules["tinygrad.helpers"].Context(SCACHE=0):  # tinygrad's own key leaves out tags
        return schedule.lower_sink_to_linear(function)
