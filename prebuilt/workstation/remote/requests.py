"""What the near side asks of the far side, and the answers. Paths in a request are from the far job's folder."""

from typing import NamedTuple

from prebuilt.inputs.declaration import Declaration
from prebuilt.jobs.environment import CacheUse
from prebuilt.jobs.tasks.jits import Measurement
from prebuilt.jobs.tasks.measuring import Measured
from prebuilt.machine import Cpu
from prebuilt.records.built import Built
from prebuilt.records.recipe import Recipe

SIGHTINGS, QUESTION = "/sightings", "/question"  # returned files whose names cannot clash with an output's


class Work(NamedTuple):
    declaration: Declaration
    recipe: Recipe
    cpu: Cpu  # the near side's
    measure: Measurement | None = None  # None for a compile
    variables: tuple[str, ...] = ()  # the names in scons's ENV, without values, to warn of those that are read
    cache_use: CacheUse | None = None
    has_onnxruntime: bool = False  # whether the near side has it, and so can run it for the far side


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
