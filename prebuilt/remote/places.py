"""From the address that the user gave to the executor that runs jobs there."""

from prebuilt.build.executor import Executor, Local


def executor_for(url: str | None) -> Executor:
    if not url:
        return Local()
    from prebuilt.remote.executor import Remote

    return Remote(url)
