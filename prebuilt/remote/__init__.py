"""Other machines: shared stores, and jobs that travel over SSH or to a Dask pool."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prebuilt.jobs.job import Job


def job_maker(url: str | None) -> Callable[..., Job]:
    """Makes jobs that run at `url`, or here. Nothing heavy is imported until one is needed."""

    def make(*arguments: Any) -> Job:
        from prebuilt.jobs.job import Job

        job = Job(*arguments)
        if not url or not job.package:  # without tinygrad there is no device to go to
            return job
        from prebuilt.remote.job import RemoteJob

        return RemoteJob(url, *arguments)

    return make


def check(url: str) -> str:
    from prebuilt.remote.job import describe

    return describe(url)
