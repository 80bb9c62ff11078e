"""The tasks that make a model's pickles, and check them."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from prebuilt.inputs import onnx
from prebuilt.jobs.tasks import Nothing, Task


class Extract(NamedTuple):
    source: Path
    output: Path
    input_shapes: Mapping[str, list[int]]


class StagedModel(NamedTuple):
    original: Path  # the ONNX file, as onnxruntime and the built-in extractor read it
    source: Path  # as tinygrad reads it: the same file, or a mended copy
    pickle: Path
    metadata: Path
    references: Path  # onnxruntime's answers to the probes, if it gave any
    unjitted: Path  # the un-JITted model's answer to the last probe, if it was run ahead of the replay check
    interface: dict[str, onnx.Value]
    outputs: list[str]  # that the pickle returns
    all_outputs: bool  # in a dict, by name
    input_shapes: Mapping[str, list[int]]
    guessed: list[str]  # the inputs whose free dimensions were taken as 1
    divisors: list[str]  # the integer inputs that it divides by
    is_half: bool
    is_large: bool  # so large that memory matters more than seconds
    is_builtin: bool  # whether our compiler makes the pickle
    samples: str | None
    has_onnxruntime: bool

    @property
    def awaits_unjitted(self) -> bool:
        """Whether the compiler must give that answer: the replay check has no other that it could hold to tightly."""
        return self.is_builtin and (self.is_half or not self.has_onnxruntime)


class ModelReplayed(NamedTuple):
    agrees_with_onnxruntime: bool
    kernels: int


class Compile(NamedTuple):
    model: StagedModel
    writes_metadata: bool


class Compiled(NamedTuple):
    kernels: int
    lowered: int


class Started(NamedTuple):
    renderer: str


EXTRACT = Task("worker.compile.metadata.extract", Extract, Nothing)
COMPILE = Task("worker.compile.compiler.compile_model", Compile, Compiled)
ANSWER_PROBES = Task("worker.check.reference.answer_probes", StagedModel, Nothing)
RUN_UNJITTED = Task("worker.compile.compiler.run_unjitted", StagedModel, Nothing)
DIAGNOSE = Task("worker.compile.compiler.diagnose", StagedModel, Nothing)
REPLAY = Task("worker.check.model_replay.replay", StagedModel, ModelReplayed)
PROBE = Task("worker.check.probe.probe", Nothing, Started)
