"""What a script's process leaves for the replay check: one note for each JIT that it pickled."""

import os
import pickle
from pathlib import Path
from typing import Any, NamedTuple

from prebuilt.jobs.tasks.jits import NOTE, ModelSeen
from prebuilt.worker.check import calls


class Mark(NamedTuple):
    """Ties a saved JIT to its note. It leaves the weights out, so that damage to them cannot break the tie."""

    inputs: str
    kernels: tuple[str, ...]  # their names


class Case(NamedTuple):
    """A call of the plain function. All values are numpy arrays, and the inputs are flat."""

    inputs: list[Any]
    expected: dict[str, Any]


class Note(NamedTuple):
    marks: frozenset[Mark]
    models: tuple[ModelSeen, ...]
    obstacle: str = ""  # why there are no cases
    call: calls.Call | None = None
    captured: Case | None = None  # the script's own capturing call
    cases: tuple[Case, ...] = ()  # on inputs that it was not captured with
    has_state: bool = False  # of its own, besides its arguments
    doubt: str = ""  # why a right pickle might not match the cases
    is_tuned: bool = False  # its kernels may round otherwise than the plain function's


def mark_of(captured: Any) -> Mark:
    """It reads no cached property of a kernel, which would then be pickled with it."""
    inputs = [(each.shape, each.dtype.name, each.device) for each in calls.expected_by(captured)]
    if hasattr(captured, "jit_cache"):
        names = [item.prg.p.name for item in captured.jit_cache if hasattr(item.prg, "p")]
    else:
        graph = captured.linear.toposort(gate=lambda uop: uop.op.name != "PROGRAM")
        names = [uop.src[0].arg.name for uop in graph if uop.op.name == "CALL" and uop.src[0].op.name == "PROGRAM"]
    return Mark(repr((captured.expected_names, inputs)), tuple(names))


def reason(error: Exception) -> str:
    """It goes into the record, so it holds no message of the error's, which may name a path."""
    return str(error) if isinstance(error, calls.Unrepeatable) else f"observing it raised {type(error).__name__}"


def write(folder: Path, note: Note) -> None:
    path = Path(folder, f"{len(os.listdir(folder)):06}-{os.getpid()}.partial")
    path.write_bytes(pickle.dumps(note, protocol=5))
    path.replace(path.with_suffix(NOTE))


def read_all(folder: Path) -> list[Note]:
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"*{NOTE}"))]
