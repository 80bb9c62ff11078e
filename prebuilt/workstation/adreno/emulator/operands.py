"""Registers, constants and immediates, as C."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from prebuilt.workstation.adreno.emulator.listing import Unknown
from prebuilt.workstation.adreno.emulator.meanings import FLOAT_IMMEDIATES, ValueKind

REGISTERS, CONSTANTS = 256, 1024  # as in launch.h
ADDRESS, PREDICATE = 61 * 4, 62 * 4  # a0.x and p0.x are numbered among the registers
_OPERAND = re.compile(r"(?P<modifiers>(?:\((?:neg|abs|absneg|r|last|even)\))*)(?P<half>h?)(?P<body>.+)")
_PLACE = re.compile(r"(?P<file>[rcap])(?:(?P<number>\d+)\.(?P<lane>[xyzw])|<a0\.x(?: \+ (?P<offset>-?\d+))?>)")
_INTEGER = re.compile(r"(-?\d+)|\((-?\d+)\)")


class Operand(NamedTuple):
    modifiers: frozenset[str]
    half: bool
    file: str  # r or c; empty for an immediate
    number: int
    relative: bool  # to a0.x
    text: str

    def after(self, steps: int) -> "Operand":
        return self._replace(number=self.number + steps)


def parse(text: str) -> Operand:
    parts = _OPERAND.fullmatch(text)
    if not parts:
        raise Unknown
    modifiers, half = frozenset(re.findall(r"\w+", parts["modifiers"])), bool(parts["half"])
    place = _PLACE.fullmatch(parts["body"])
    if not place:
        return Operand(modifiers, half, "", 0, False, parts["body"])
    if place["number"] is None:
        return Operand(modifiers, half, place["file"], int(place["offset"] or 0), True, "")
    index = int(place["number"]) * 4 + "xyzw".index(place["lane"])
    if place["file"] == "a":
        return Operand(modifiers, True, "r", ADDRESS + index, False, "")
    if place["file"] == "p":
        return Operand(modifiers, False, "r", PREDICATE + index, False, "")
    return Operand(modifiers, half, place["file"], index, False, "")


@dataclass
class Operands:
    """Writes operands as C, and notes what the kernel uses.

    A register is a C variable, unless the kernel indexes its registers: then all stay in the thread's arrays.
    """

    in_arrays: bool
    variables: dict[str, str] = field(default_factory=dict)  # each with its place in the thread
    reads_half_constants: bool = False

    def register(self, operand: Operand) -> str:
        if operand.file != "r":
            raise Unknown
        place = f"thread->{'half' if operand.half else 'full'}[{self._index(operand, REGISTERS)}]"
        if self.in_arrays:
            return place
        name = f"{'h' if operand.half else 'r'}{operand.number}"
        self.variables[name] = place
        return name

    def bits(self, operand: Operand, kind: ValueKind) -> str:
        """What a register or a constant holds."""
        if operand.file != "c":
            return self.register(operand)
        self.reads_half_constants |= operand.half
        table = "constants" if not operand.half else "half_floats" if kind == ValueKind.FLOAT else "half_integers"
        return f"launch->{table}[{self._index(operand, CONSTANTS)}]"

    def value(self, operand: Operand, kind: ValueKind) -> str:
        """As 32 bits of this kind, with its modifiers applied."""
        value = widened(self.bits(operand, kind), kind, operand.half) if operand.file else _immediate(operand, kind)
        signs = operand.modifiers & {"abs", "neg", "absneg"}
        if signs and kind == ValueKind.UNSIGNED:
            raise Unknown
        if signs - {"neg"}:
            value = f"__builtin_{'fabsf' if kind == ValueKind.FLOAT else 'abs'}({value})"
        return f"(-{value})" if signs - {"abs"} else value

    def _index(self, operand: Operand, limit: int) -> str:
        if operand.relative:
            address = self.register(Operand(frozenset(), True, "r", ADDRESS, False, ""))
            return f"INDEX((s16){address} + {operand.number}, {limit})"
        if operand.number >= limit:
            raise Unknown
        return str(operand.number)


def widened(bits: str, kind: ValueKind, half: bool) -> str:
    if kind == ValueKind.FLOAT:
        return f"{'HALF' if half else 'FLOAT'}({bits})"
    return f"(s32)(s16){bits}" if half and kind == ValueKind.SIGNED else f"({kind}){bits}"


def _immediate(operand: Operand, kind: ValueKind) -> str:
    if kind == ValueKind.FLOAT and operand.text in FLOAT_IMMEDIATES:
        value = f"(f32){FLOAT_IMMEDIATES[operand.text]!r}"
        return f"HALF(HALF_BITS({value}))" if operand.half else value
    if kind != ValueKind.FLOAT and (number := _INTEGER.fullmatch(operand.text)):
        return widened(f"({'u16' if operand.half else 'u32'}){number[1] or number[2]}", kind, operand.half)
    raise Unknown
