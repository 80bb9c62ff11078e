"""A record: one build's recipe, and the digests of its outputs. docs/formats.md gives the layout.

`outputs` and `signature` mean what they mean to the forks' own script, so that both can share a tree.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from prebuilt.records import recipe as recipes
from prebuilt.records.built import Built
from prebuilt.records.observed import Observed
from prebuilt.records.recipe import Recipe
from prebuilt.storage import documents, typed
from prebuilt.storage.documents import Json
from prebuilt.storage.typed import Digest, FileName, Label

FORMAT = 2
OURS = "prebuilt"  # the part of an entry that the forks' script does not know
Thresholds = Mapping[Label, Mapping[str, float]]  # by slice or pattern, then "error" or "cosine"


class ReceiptKind(enum.StrEnum):
    AGREEMENT = "agreement"
    PILOT = "pilot"


class Pin(NamedTuple):
    """A receipt's file name, and the digest that it must have."""

    file: FileName
    sha256: Digest
    slices: tuple[Label, ...] = ()
    precision: str = ""


class Placement(NamedTuple):
    """Whether a build is committed, and where it is selected."""

    local: bool = False  # this machine only: commit=False
    selected_in: str = ""  # the folder of its PrebuiltSelect, from the root
    rank: int = 0  # how many committed builds of the same files come before it in that PrebuiltSelect


class Layout(NamedTuple):
    """Where the inputs are. It decides no output, so it is not in the key."""

    root: str  # from the record's folder; the rest are from the root
    import_path: tuple[str, ...] = ()
    tinygrad: str = ""  # a checkout outside the tree
    spelling: str = ""  # of the flags, for the forks' signature
    placement: Placement = Placement()
    ignore: tuple[str, ...] = ()
    received_in: str = ""  # for a download: the folder that it was unpacked into, relative to the record's
    acknowledged: tuple[str, ...] = ()


class Qualification(NamedTuple):
    """The agreement that is asked of a build."""

    samples: str  # empty for synthetic ones
    thresholds: Thresholds = {}


class LegacyRecord(NamedTuple):
    """What the forks' own script writes."""

    name: str
    outputs: dict[FileName, Digest]
    signature: str | None = None

    @property
    def target(self) -> str:
        return "QCOM"

    @property
    def pinned_files(self) -> dict[str, str]:
        return self.outputs

    def entry(self) -> Json:
        return recipes.without_defaults({"outputs": self.outputs, "signature": self.signature})


class Record(NamedTuple):
    name: str
    outputs: dict[FileName, Digest]
    signature: str | None
    key: Digest
    seal: Digest
    recipe: Recipe
    built: Built
    layout: Layout
    qualification: Qualification | None = None
    receipts: Mapping[ReceiptKind, Pin] = {}
    observed: Observed | None = None  # None if the compile was not observed and env.Depends names nothing

    @property
    def target(self) -> str:
        return recipes.target(self.recipe) or self.built.target

    @property
    def pinned_files(self) -> dict[str, str]:
        return self.outputs | {pin.file: pin.sha256 for pin in self.receipts.values()}

    def is_sealed(self) -> bool:
        """False where a hand edit or a merge has paired one build's recipe with another's outputs."""
        key = recipes.key(self.recipe)
        return (self.key, self.seal) == (key, _seal(key, self.outputs))

    def entry(self) -> Json:
        ours = {part: value for part, value in typed.to_json(self).items() if part not in LegacyRecord._fields}
        return LegacyRecord(self.name, self.outputs, self.signature).entry() | {OURS: ours | {"format": FORMAT}}


AnyRecord = Record | LegacyRecord


def _seal(key: str, outputs: dict[str, str]) -> str:
    return documents.digest([key, outputs])


def new(name: str, made_from: Recipe, outputs: dict[str, str], built: Built, layout: Layout) -> Record:
    key = recipes.key(made_from)
    return Record(name, outputs, None, key, _seal(key, outputs), made_from, built, layout)


def parse(name: str, raw: object, place: object) -> AnyRecord:
    typed.parse(FileName, name, place, "a record's name")
    entry = typed.parse(Json, raw, place, name)
    legacy = typed.parse(LegacyRecord, entry | {"name": name}, place, name)
    if OURS not in entry:
        return legacy
    ours = typed.parse(Json, entry[OURS], place, f"{name}.{OURS}")
    documents.check_format(ours, FORMAT, f"{place}: the record {name}")
    return typed.parse(Record, ours | legacy._asdict(), place, f"{name}.{OURS}")
