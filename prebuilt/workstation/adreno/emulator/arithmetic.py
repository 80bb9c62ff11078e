"""Instructions that compute: the formulas of meanings.py, moves and conversions."""

import re

from prebuilt.workstation.adreno.emulator.listing import Instruction, Unknown
from prebuilt.workstation.adreno.emulator.meanings import MEANINGS, TYPES, Type, ValueKind
from prebuilt.workstation.adreno.emulator.operands import Operand, Operands, parse, widened

_MOVE = re.compile(rf"(?:mov|cov)\.({'|'.join(TYPES)})({'|'.join(TYPES)})")
_SWAPS = ("swz.u32u32", "swz.u16u16", "swz.f32f32", "swz.f16f16", "swz.s32s32", "swz.s16s16")


def statement(instruction: Instruction, spell: Operands) -> str:
    """Under (rptN) the destination advances each time, and so does each source marked (r)."""
    if not instruction.operands:
        raise Unknown
    target, *sources = map(parse, instruction.operands)
    steps = []
    for step in range(instruction.repeats):
        now = [source.after(step) if "r" in source.modifiers else source for source in sources]
        steps.append(_once(instruction, target.after(step), now, spell))
    return " ".join(steps)


def _once(instruction: Instruction, target: Operand, sources: list[Operand], spell: Operands) -> str:
    name = "mov.s16s16" if instruction.name == "mova" else instruction.name
    if name in MEANINGS:
        return f"{spell.register(target)} = {_formula(instruction, target, sources, spell)};"
    if instruction.flags:
        raise Unknown
    if name in _SWAPS and len(sources) == 3:
        first, second, *read = map(spell.register, (target, *sources))
        return f"{{ u32 kept = {read[1]}; {first} = {read[0]}; {second} = kept; }}"
    if (types := _MOVE.fullmatch(name)) and len(sources) == 1:
        old, new = TYPES[types[1]], TYPES[types[2]]
        source = sources[0]._replace(half=old.bits < 32)
        bits = spell.bits(source, old.kind) if source.file else f"(u{max(old.bits, 16)}){instruction.low_word}u"
        converted = _converted(bits, old, new, to_nearest="even" in target.modifiers)
        return f"{spell.register(target._replace(half=new.bits < 32))} = {converted};"
    raise Unknown


def _formula(instruction: Instruction, target: Operand, sources: list[Operand], spell: Operands) -> str:
    """An instruction works at its sources' width. A destination of the other width is a conversion after it."""
    meaning = MEANINGS[instruction.name]
    formula = meaning.saturated if instruction.flags == {"sat"} else "" if instruction.flags else meaning.formula
    if not formula or target.modifiers:
        raise Unknown
    half = any(source.half for source in sources)
    values = {name: spell.value(source, meaning.sources) for name, source in zip("abc", sources, strict=False)}
    kind = meaning.result or meaning.sources
    value = f"({kind})({formula.format(bits=16 if half else 32, **values)})"
    if meaning.always_32_bits:
        return value
    if kind == ValueKind.FLOAT:
        bits = f"{'HALF_BITS' if half else 'FLOAT_BITS'}({value})"
    else:
        bits = f"(u16){value}" if half else value
    return _converted(bits, Type(kind, 16 if half else 32), Type(kind, 16 if target.half else 32), to_nearest=False)


def _converted(bits: str, old: Type, new: Type, to_nearest: bool) -> str:
    """Unless it is marked (even), a conversion rounds toward zero."""
    if old == new:
        return bits
    if old.bits == 8:  # despite its name, u8 is widened by its sign; Mesa relies on that, and on nothing else
        if new.kind != ValueKind.SIGNED:
            raise Unknown
        return f"(s32)(s8){bits}"
    value = widened(bits, old.kind, half=old.bits == 16)
    if new.kind == ValueKind.FLOAT:
        exact = to_nearest or old.bits < new.bits
        return f"{'FLOAT' if new.bits == 32 else 'HALF'}_BITS{'' if exact else '_TOWARD_ZERO'}({value})"
    if old.kind != ValueKind.FLOAT:
        return f"(u{new.bits}){value}"
    if new.bits == 8:
        raise Unknown
    whole = f"__builtin_rintf({value})" if to_nearest else value
    return f"({'s' if new.kind == ValueKind.SIGNED else 'u'}{new.bits}){whole}"  # saturates, by a flag of native.py
