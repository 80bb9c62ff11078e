"""What each arithmetic instruction computes, as C. Mesa's src/freedreno/isa and ir3 are the authority.

Branches and memory are not formulas, and are in translate.py and transfers.py.
"""

import math
from enum import StrEnum
from typing import NamedTuple


class ValueKind(StrEnum):
    """How a register's bits are read. The value is the type's name in kernel.h."""

    FLOAT = "f32"
    UNSIGNED = "u32"
    SIGNED = "s32"


class Meaning(NamedTuple):
    """`formula` names its sources {a}, {b} and {c}. A half register is widened first, and {bits} is then 16."""

    sources: ValueKind
    formula: str
    result: ValueKind | None = None  # where it is not the sources' kind
    always_32_bits: bool = False  # the result is not cut to the sources' width
    saturated: str = ""  # the formula under (sat), where that is known


F, U, S = ValueKind.FLOAT, ValueKind.UNSIGNED, ValueKind.SIGNED
_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_LARGER, _SMALLER = "{a} > {b} ? {a} : {b}", "{a} < {b} ? {a} : {b}"


def _float(formula: str) -> Meaning:
    return Meaning(F, formula, saturated=f"unit_range({formula})")


def _named(names: str, meaning: Meaning) -> dict[str, Meaning]:
    return dict.fromkeys(names.split(), meaning)


MEANINGS: dict[str, Meaning] = {
    "add.f": _float("{a} + {b}"),
    "mul.f": _float("{a} * {b}"),
    **_named("mad.f32 mad.f16", _float("{a} * {b} + {c}")),  # not fused
    "max.f": _float("larger({a}, {b})"),
    "min.f": _float("-larger(-{a}, -{b})"),
    "absneg.f": _float("{a}"),
    "sign.f": _float("({a} > 0) - ({a} < 0)"),
    "floor.f": _float("__builtin_floorf({a})"),
    "ceil.f": _float("__builtin_ceilf({a})"),
    "trunc.f": _float("__builtin_truncf({a})"),
    "rndne.f": _float("__builtin_rintf({a})"),
    "rcp": _float("1 / {a}"),
    "sqrt": _float("__builtin_sqrtf({a})"),
    **_named("rsq hrsq", _float("1 / __builtin_sqrtf({a})")),
    **_named("exp2 hexp2", _float("launch->exp2({a})")),
    **_named("log2 hlog2", _float("launch->log2({a})")),
    "sin": _float("launch->sin({a})"),
    "cos": _float("launch->cos({a})"),
    "add.u": Meaning(U, "{a} + {b}", saturated="{a} > ONES({bits}) - {b} ? ONES({bits}) : {a} + {b}"),
    "sub.u": Meaning(U, "{a} - {b}", saturated="{a} > {b} ? {a} - {b} : 0"),
    "add.s": Meaning(S, "{a} + {b}"),
    "sub.s": Meaning(S, "{a} - {b}"),
    "sad.s32": Meaning(S, "{a} + {b} + {c}"),
    "absneg.s": Meaning(S, "{a}"),
    "max.u": Meaning(U, _LARGER),
    "max.s": Meaning(S, _LARGER),
    "min.u": Meaning(U, _SMALLER),
    "min.s": Meaning(S, _SMALLER),
    "mull.u": Meaning(U, "({a} & 0xffff) * ({b} & 0xffff)"),
    "madsh.m16": Meaning(U, "(({a} & 0xffff) * ({b} >> 16) << 16) + {c}"),
    "mul.u24": Meaning(U, "({a} & 0xffffff) * ({b} & 0xffffff)", always_32_bits=True),
    "mul.s24": Meaning(S, "({a} << 8 >> 8) * ({b} << 8 >> 8)", always_32_bits=True),
    "mad.u24": Meaning(U, "({a} & 0xffffff) * ({b} & 0xffffff) + {c}"),
    "mad.s24": Meaning(S, "({a} << 8 >> 8) * ({b} << 8 >> 8) + {c}"),
    "and.b": Meaning(U, "{a} & {b}"),
    "or.b": Meaning(U, "{a} | {b}"),
    "xor.b": Meaning(U, "{a} ^ {b}"),
    "not.b": Meaning(U, "~{a}"),
    "clz.b": Meaning(U, "{a} ? __builtin_clz({a}) - (32 - {bits}) : -1"),
    "shl.b": Meaning(U, "{a} << {b} % {bits}"),
    "shr.b": Meaning(U, "{a} >> {b} % {bits}"),
    "ashr.b": Meaning(S, "{a} >> (u32){b} % {bits}"),
    "shrm": Meaning(U, "({b} >> {a} % {bits}) & {c}"),
    "shlm": Meaning(U, "({b} << {a} % {bits}) & {c}"),
    "shrg": Meaning(U, "({b} >> {a} % {bits}) | {c}"),
    "shlg": Meaning(U, "({b} << {a} % {bits}) | {c}"),
    "andg": Meaning(U, "({b} & {a}) | {c}"),
    **_named("sel.b32 sel.b16", Meaning(U, "{b} ? {a} : {c}")),
    **_named("sel.s32 sel.s16", Meaning(S, "{b} >= 0 ? {a} : {c}")),
    **{
        f"{family}.{letter}.{relation}": Meaning(kind, f"{sign}({{a}} {operator} {{b}})", U, always_32_bits=True)
        for family, sign in (("cmps", "+"), ("cmpv", "-"))  # true is 1 for cmps, and all ones for cmpv
        for letter, kind in (("f", F), ("u", U), ("s", S))
        for relation, operator in _RELATIONS.items()
    },
}

# The floats that an instruction can hold, as Mesa prints them.
FLOAT_IMMEDIATES = {
    **{f"({value})": value for value in (0.0, 0.5, 1.0, 2.0, 4.0)},
    "(e)": math.e,
    "(pi)": math.pi,
    "(1/pi)": 1 / math.pi,
    "(log2(e))": math.log2(math.e),
    "(1/log2(e))": 1 / math.log2(math.e),
    "(log2(10))": math.log2(10),
    "(1/log2(10))": 1 / math.log2(10),
}


class Type(NamedTuple):
    """A type in the name of a move, a conversion or a transfer. Those under 32 bits live in half registers."""

    kind: ValueKind
    bits: int


TYPES = {
    "f32": Type(F, 32),
    "u32": Type(U, 32),
    "s32": Type(S, 32),
    "f16": Type(F, 16),
    "u16": Type(U, 16),
    "s16": Type(S, 16),
    "u8": Type(U, 8),
    "u8_32": Type(U, 8),
}
