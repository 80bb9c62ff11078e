"""From the place that the user named to the executor that runs jobs there."""

from prebuilt.build.executor import Executor, Local

EMULATOR = "emulator"


def executor_for(place: str | None) -> Executor:
    if not place:
        return Local()
    if place == EMULATOR:
        from prebuilt.workstation.adreno.emulated import Emulated

        return Emulated()
    from prebuilt.workstation.remote.executor import Remote

    return Remote(place)
