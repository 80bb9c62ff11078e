"""The tasks that talk to Qualcomm AI Hub, S3 and SageMaker."""

import enum
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from prebuilt.storage.typed import Label
from prebuilt.tasks import Task
from prebuilt.tasks.samples import Prepared, Stacks


class Step(enum.StrEnum):
    """In order. One job on a device serves both to validate and to profile."""

    QUANTIZE = "quantize"
    COMPILE = "compile"
    VALIDATE = "validate"
    PROFILE = "profile"
    DOWNLOAD = "download"

    def is_before(self, other: "Step") -> bool:
        return list(Step).index(self) < list(Step).index(other)


class Runtime(enum.StrEnum):
    TFLITE = "tflite"
    CONTEXT_BINARY = "qnn_context_binary"
    ONNX = "onnx"


class Device(NamedTuple):
    name: str = ""
    os: str = ""
    attributes: tuple[str, ...] = ()


class Target(NamedTuple):
    """What to ask of the service. All of it is in the recipe."""

    runtime: Runtime
    device: Device | None = None
    options: Mapping[str, str] = {}  # by kind of job
    job_names: Mapping[str, str] = {}
    model_id: str = ""  # of a model that is already there, as the first step's input


class Plan(NamedTuple):
    """How to run the steps. None of it decides the outputs."""

    timeout: float = 3600  # seconds for each job
    python: str | None = None  # the interpreter that has the SDK
    first: Step = Step.QUANTIZE  # earlier steps must have been submitted before
    again: bool = False  # do not pick up jobs that have finished


class Source(NamedTuple):
    path: Path
    digest: str
    external: list[str]


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str


class Steps(NamedTuple):
    plan: Plan
    target: Target
    compiles: bool = True
    runs: bool = False
    source: Source | None = None
    inputs: tuple[Input, ...] = ()  # in the graph's own order, which the service goes by
    calibration: Prepared | None = None
    samples: Prepared | None = None
    output_names: tuple[str, ...] = ()
    outputs: Path | None = None
    download: Path | None = None


class Profile(NamedTuple):
    latency_ms: float
    memory_mb: float
    layers: dict[str, int]  # by compute unit

    def __str__(self) -> str:
        layers = ", ".join(f"{count} on {unit}" for unit, count in self.layers.items())
        return f"latency {self.latency_ms:g} ms; peak memory {self.memory_mb:g} MB; layers: {layers}"


class Done(NamedTuple):
    sdk: str
    model_id: str
    toolchain: dict[str, Label]
    device: Device | None = None
    profile: Profile | None = None
    outputs: Stacks | None = None


class Download(NamedTuple):
    url: str | None
    job: str | None  # a SageMaker training job
    folder: Path


STEPS = Task("aihub_steps.run", Steps, Done)
DOWNLOAD = Task("training_jobs.download", Download, Path)
