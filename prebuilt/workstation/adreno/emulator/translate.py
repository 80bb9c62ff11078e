"""A kernel's instructions as one C function, which runs one thread up to its end or its next barrier."""

from typing import NamedTuple

from prebuilt.workstation.adreno.emulator import arithmetic
from prebuilt.workstation.adreno.emulator.listing import Instruction, Unknown
from prebuilt.workstation.adreno.emulator.operands import Operands, parse
from prebuilt.workstation.adreno.emulator.transfers import Transfers

_BRANCHES = {"jump": "", "br": "", "brao": " || ", "braa": " && "}  # and what joins their conditions
_PREDICATION = {"predt": "!", "predf": "", "prede": None}  # the test under which a thread skips what follows
_BARRIERS = ("bar", "bar.g", "bar.l", "bar.g.l")


class Undecodable(Unknown):
    """Bits that are no instruction, as far as Mesa knows."""


class Needs(NamedTuple):
    """What a translated kernel takes from a launch."""

    has_barrier: bool
    reads_half_constants: bool
    windows: int  # one for each instruction that reaches global memory
    samplers: tuple[int, ...]
    textures: tuple[int, ...]
    images: tuple[int, ...]


def translate(program: list[Instruction]) -> tuple[str, Needs]:
    """Raises Unknown, naming the first instruction that a thread could reach and that has no known meaning."""
    reached = _reachable(program)
    spell = Operands(in_arrays=any("r<" in instruction.text for instruction in reached))
    transfers = Transfers(spell)
    body = []
    for instruction in reached:
        try:
            statement = (
                _control(instruction, program, spell)
                or transfers.statement(instruction)
                or arithmetic.statement(instruction, spell)
            )
        except Unknown:
            raise (Unknown if instruction.name else Undecodable)(str(instruction)) from None
        body.append(f"#line {instruction.place + 1}\nat{instruction.place}: {statement}")
    barriers = [instruction.place for instruction in reached if instruction.name in _BARRIERS]
    saved = spell.variables.items() if barriers else ()
    source = [
        "void run_thread(Launch *restrict launch, Thread *restrict thread) {",
        *(f"{'u16' if name.startswith('h') else 'u32'} {name} = {at};" for name, at in spell.variables.items()),
        *(f"if (thread->barrier == {place}) goto at{place + 1};" for place in barriers),
        *body,
        f"at{len(program)}: STOP(LEFT_THE_CODE);",
        "wait:",
        *(f"{at} = {name};" for name, at in saved),
        "return; }",
    ]
    slots = (tuple(sorted(used)) for used in (transfers.samplers, transfers.textures, transfers.images))
    return "\n".join(source), Needs(bool(barriers), spell.reads_half_constants, transfers.windows, *slots)


def _reachable(program: list[Instruction]) -> list[Instruction]:
    """The instructions that a thread can reach. Padding and data may follow the code."""
    seen: set[int] = set()
    waiting = [0]
    while waiting:
        place = waiting.pop()
        if place in seen or not 0 <= place < len(program):
            continue
        seen.add(place)
        instruction = program[place]
        if instruction.name in _BRANCHES:
            waiting.append(_target(instruction))
        if instruction.name not in ("end", "jump"):
            waiting.append(place + 1)
    return [program[place] for place in sorted(seen)]


def _target(branch: Instruction) -> int:
    return branch.place + int(branch.operands[-1].removeprefix("#"))


def _control(instruction: Instruction, program: list[Instruction], spell: Operands) -> str | None:
    """The instruction as C, or None if it is not control flow."""
    name = instruction.name
    if instruction.flags:
        return None
    if name in ("nop", "prede") or name.startswith("fence"):
        return ";"
    if name == "end":
        return "END;"
    if name in _BARRIERS:
        return "BARRIER;"
    if name in _PREDICATION:
        return f"if ({_PREDICATION[name]}{spell.register(parse('p0.x'))}) goto at{_region_end(instruction, program)};"
    if name not in _BRANCHES:
        return None
    target = _target(instruction)
    if not 0 <= target < len(program):
        jump = "STOP(LEFT_THE_CODE);"
    elif target <= instruction.place:
        jump = f"{{ SPEND({instruction.place - target + 1}); goto at{target}; }}"
    else:
        jump = f"goto at{target};"
    conditions = [
        ("!" if text.startswith("!") else "") + spell.register(parse(text.removeprefix("!")))
        for text in instruction.operands[:-1]
    ]
    return f"if ({_BRANCHES[name].join(conditions)}) {jump}" if conditions else jump


def _region_end(start: Instruction, program: list[Instruction]) -> int:
    """Where a predicated region ends. We jump over it, which is right only if it has no branch or barrier."""
    for instruction in program[start.place + 1 :]:
        if instruction.name in _PREDICATION:
            return instruction.place
        if instruction.name in (*_BRANCHES, *_BARRIERS, "end"):
            break
    raise Unknown
