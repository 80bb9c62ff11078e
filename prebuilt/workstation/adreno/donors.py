"""The kernels of a device's pickle, to be used again by a PC that cannot compile them.

The pickle is read with every class replaced by an inert one. So nothing in it runs, and its tinygrad may be another.
"""

import itertools
import pickle
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from prebuilt.internals.qcom.programs import Donor
from prebuilt.storage import pickles
from prebuilt.storage.inert import Inert
from prebuilt.workstation.adreno import opencl

# Before tinygrad 0.14, kernels with the same name get a numeric suffix, which differs between processes.
_NAMESAKES = re.compile(r"(__kernel void \w+?)n\d+\(")


class Donors:
    def __init__(self, kernels: Iterable[Donor]) -> None:
        self._exact = {kernel.source: kernel for kernel in kernels}
        self._renamed = {_without_count(source): kernel for source, kernel in self._exact.items()}

    def find(self, source: str) -> Donor | None:
        return self._exact.get(source) or self._renamed.get(_without_count(source))


def _without_count(source: str) -> str:
    return _NAMESAKES.sub(r"\1(", source, count=1)


def read(file: BinaryIO) -> list[Donor]:
    """Raises pickles.BrokenPickle."""
    made: list[Inert] = []

    class Noted(Inert):
        def __new__(cls, *_: Any, **__: Any) -> "Noted":
            made.append(super().__new__(cls))
            return made[-1]  # type: ignore[return-value]

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return Noted

        def persistent_load(self, _: Any) -> None:
            """Ignore a buffer that is stored outside the opcodes."""

    pickles.survey(file)
    pickles.opcodes_length(file)  # leaves the file at the first opcode
    try:
        Reader(file, buffers=itertools.repeat(b"")).load()
    except Exception as error:  # well-formed opcodes can still raise any exception
        raise pickles.BrokenPickle(f"its opcodes cannot be followed ({error})") from None
    return [donor for each in made for donor in _as_donor(each)]


def _as_donor(program: Inert) -> Iterator[Donor]:
    """From 0.13 a program is a UOp, with a UOp each for its source and binary. Before, it is a CompiledRunner."""
    states = (argument.state for argument in program.arguments if isinstance(argument, Inert))
    described = next((state for state in states if isinstance(state, dict) and "local_size" in state), None)
    if described is None:
        return
    children = [child for argument in program.arguments if isinstance(argument, tuple) for child in argument]
    parts = [*program.arguments, *described.values()]
    parts += [part for child in children if isinstance(child, Inert) for part in child.arguments]
    source = next((part for part in parts if isinstance(part, str) and opencl.is_opencl(part)), None)
    binary = next((part for part in parts if isinstance(part, bytes | bytearray)), None)
    if source and binary:
        local_size = described["local_size"]
        yield Donor(described["name"], source, bytes(binary), local_size and tuple(local_size))
