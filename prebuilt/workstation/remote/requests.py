"""What the near side asks of the far side, and the answers. Paths in a request are from the far job's folder."""

from typing import NamedTuple

from prebuilt.inputs.declaration import Declaration
from prebuilt.jobs.environment import CacheUse
from prebuilt.jobs.tasks.jits import Measurement
from prebuilt.jobs.tasks.measuring import Measured
from prebuilt.machine import Cpu
from prebuilt.records.built import Built
from prebuilt.records.recipe import Recipe

SIGHTINGS, QUESTION = "/sightings", "/question"  # among the files that come back, names that no output can have


class Work(NamedTuple):
    declaration: Declaration
    recipe: Recipe
    cpu: Cpu  # the near side's
    measure: Measurement | None = None  # None for a compile
    variables: tuple[str, ...] = ()  # the names alone of scons's ENV, for the notice about those that are read
    cache_use: CacheUse | None = None
    has_onnxruntime: bool = False  # the near side, which then answers the far side's questions


class Request(NamedTuple):
    work: Work | None = None  # None asks what the machine has


class Machine(NamedTuple):
    python: str
    numpy: str | None
    clang: str | None
    gpus: list[str]


class Answer(NamedTuple):
    built: Built | None = None
    measured: Measured | None = None
    machine: Machine | None = None
    declined: str = ""  # why the job is better done on the near side
    slots: dict[str, int] | None = None  # a pool's, by kind of device
