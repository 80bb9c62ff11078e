"""The tasks that unpickle a file and look at it."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from prebuilt.jobs.tasks import Task
from prebuilt.storage.documents import Json
from prebuilt.storage.typed import Label


class LoadCheck(NamedTuple):
    path: Path
    metadata: Path | None = None
    dtypes: Mapping[str, str] = {}  # what the ONNX file declared, where that is known
    is_deviceless: bool = False  # make its objects, but open no device


class Loaded(NamedTuple):
    fixed_identities: list[str]  # of the buffers that plain pickle.load would share with any equal one


class Disassemble(NamedTuple):
    path: Path
    kernel: str


class TensorFacts(NamedTuple):
    shape: tuple[int, ...] | None  # None where it is flat
    dtype: str
    device: str = ""


class Sizes(NamedTuple):
    weights: int
    scratch: int
    scratch_saved: int
    code: int


class Jit(NamedTuple):
    device: str
    renderer: str
    inputs: dict[Label, TensorFacts]
    outputs: dict[Label, TensorFacts]
    kernels: int
    image_kernels: int
    batches: list[int]
    kernel_names: list[str]
    bytes: Sizes


class Described(NamedTuple):
    jits: dict[Label, Jit]  # by place in the pickle
    value: Label | None  # of a pickle without a JIT
    work_groups: Json  # the document that work_groups= takes


LOAD_CHECK = Task("worker.check.loading.load_check", LoadCheck, Loaded)
INPUT_SHAPES = Task("worker.check.loading.input_shapes", Path, dict[str, list[int]])
DESCRIBE = Task("worker.check.inspection.describe", Path, Described)
DISASSEMBLE = Task("worker.check.inspection.disassemble", Disassemble, str)
