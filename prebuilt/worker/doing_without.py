"""Skips a check or speed-up that does not work on this tinygrad, and tells the parent."""

import contextlib
from collections.abc import Iterator

from prebuilt.errors import Misfit
from prebuilt.jobs.tasks import misfits
from prebuilt.worker.settings import SETTINGS


@contextlib.contextmanager
def if_it_fits(what: misfits.Check | misfits.Aid) -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        misfits.note(SETTINGS.scratch, what, misfit.cause)
