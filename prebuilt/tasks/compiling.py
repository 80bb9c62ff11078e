"""The tasks that make a model's pickles, and check them."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from prebuilt.tasks import Nothing, Task


class Extract(NamedTuple):
    source: Path
    output: Path
    input_shapes: Mapping[str, list[int]]


class Model(NamedTuple):
    source: Path
    pickle: Path
    metadata: Path
    input_shapes: Mapping[str, list[int]] = {}
    all_outputs: bool = False
    expected: Path | None = None  # where the built-in compiler saves the un-JITted model's answers


class Compile(NamedTuple):
    model: Model
    writes_metadata: bool


class Compiled(NamedTuple):
    kernels: int
    lowered: int


class Probed(NamedTuple):
    renderer: str


EXTRACT = Task("metadata.extract", Extract, Nothing)
COMPILE = Task("compiler.compile_model", Compile, Compiled)
REPLAY = Task("replay.replay", Model, Nothing)
PROBE = Task("probe.probe", Nothing, Probed)
