"""What an SConscript or the command line asks of Qualcomm AI Hub."""

import enum
from collections.abc import Mapping
from typing import NamedTuple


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
    model_id: str = ""  # a model already on AI Hub, to use as the first step's input


class Plan(NamedTuple):
    """How to run the steps. None of it decides the outputs."""

    timeout: float = 3600  # seconds for each job
    python: str | None = None  # the interpreter that has the SDK
    first: Step = Step.QUANTIZE  # earlier steps must have been submitted before
    again: bool = False  # submit new jobs instead of reusing finished ones
