"""From the places that the user named to the executors that run jobs there."""

import functools
import re

from prebuilt.build.executor import Executor, Local
from prebuilt.errors import PrebuiltError, UsageError
from prebuilt.jobs.job import Job
from prebuilt.records import flags
from prebuilt.storage.urls import redacted

EMULATOR = "emulator"
# A path in an address's query may hold a comma. There, only one that is followed by a place ends the address.
_PLACE = re.compile(rf"[^,?]+(?:\?.*?(?=,\s*(?:{EMULATOR}\s*(?:,|$)|[\w+]+://)|$))?")


class Venue:
    """One place to build. With no address it is this machine, as it is."""

    def __init__(self, address: str = "") -> None:
        self.address, self.is_remote = address, address not in ("", EMULATOR)
        self.name = redacted(address) if self.is_remote else "the emulator" if address else "this machine"

    @functools.cached_property
    def executor(self) -> Executor:
        if self.is_remote:
            from prebuilt.workstation.remote.executor import Remote

            return Remote(self.address)
        if self.address:
            from prebuilt.workstation.adreno.emulated import Emulated

            return Emulated()
        return Local()

    def emulates(self, job: Job) -> bool:
        """Then a failure here says nothing of what a device would do."""
        return self.address == EMULATOR and "QCOM" in flags.devices(job.declaration.flags)

    def far_obstacle(self, job: Job) -> str:
        """Why another machine is not worth sending this job to."""
        if not self.is_remote or not job.package:
            return ""
        if isinstance(gpus := self._far_gpus, PrebuiltError):
            return gpus.cause.partition("\n")[0]
        gpu = flags.needed_gpu(job.declaration.flags)
        return f"it has no {gpu} GPU" if gpu and gpu not in gpus else ""

    @functools.cached_property
    def _far_gpus(self) -> set[str] | PrebuiltError:
        """Asked once, so that a machine that is off is waited for once."""
        from prebuilt.workstation.remote.executor import gpus_at

        try:
            return gpus_at(self.address)
        except UsageError:
            raise
        except PrebuiltError as error:
            return error


def venues(places: str | None) -> list[Venue]:
    """In the order given."""
    return [Venue(address.strip()) for address in _PLACE.findall(places or "") if address.strip()] or [Venue()]


def to_measure_on(places: str | None) -> Executor:
    """The first other machine, since only a target's own figures count for a release."""
    return next((each for each in venues(places) if each.is_remote), Venue(EMULATOR)).executor
