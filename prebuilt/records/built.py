"""What a record says of how its outputs were made. None of it is in the key."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from prebuilt.machine import Cpu
from prebuilt.storage.documents import Json
from prebuilt.storage.typed import Label

CROSS_BUILT = "cross-built: it has not run on an Adreno GPU, and needs DEV=QCOM:IR3 and tinymesa on the device"


class RanOn(enum.StrEnum):
    TARGET = "target"
    EMULATOR = "emulator"
    CPU_TWINS = "cpu twins"

    @property
    def place(self) -> str:
        """To follow "run on"."""
        return {"target": "its target", "emulator": "an emulator", "cpu twins": "CPU twins"}[self]


class Precision(enum.StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    INT8 = "int8"


class Adopted(enum.StrEnum):
    OLD_RECORD = "old record"
    BY_HAND = "built by hand"


class Agreed(NamedTuple):
    """The agreement that an INT8 or AI Hub build passed. Such a build has no receipt."""

    rule: int
    precision: Precision
    count: int  # type: ignore[assignment]
    synthetic: bool
    worst: dict[Label, dict[str, float]]


class Built(NamedTuple):
    checks: tuple[str, ...] = ()
    target: str = ""
    cpu: Cpu | None = None  # for native code
    ran_on: RanOn | None = None
    input_types: Mapping[str, str] = {}
    models: Mapping[str, Mapping[str, tuple[int, ...]]] = {}  # each ONNX file that a script's JITs run, and its inputs
    unchecked_jits: Mapping[Label, Label] = {}  # why each could not be replayed, by its place
    adopted: Adopted | None = None
    agreement: Agreed | None = None
    python: str = ""
    numpy: str = ""
    clang: str = ""
    mesa: str = ""
    others: Json = {}

    def notes(self) -> list[str]:
        """What every verdict on the record tells the user."""
        notes = []
        if self.adopted:
            notes.append("adopted, not built: only a load check vouches for it")
        if self.ran_on is RanOn.CPU_TWINS:
            notes.append(CROSS_BUILT)
        return notes + [f"the JIT {place} was not checked: {why}" for place, why in self.unchecked_jits.items()]
