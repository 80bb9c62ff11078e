"""Instructions that reach memory: loads, stores, texture reads and image writes."""

import re
from dataclasses import dataclass, field

from prebuilt.workstation.adreno.emulator.listing import Instruction, Unknown
from prebuilt.workstation.adreno.emulator.meanings import TYPES, ValueKind
from prebuilt.workstation.adreno.emulator.operands import Operand, Operands, parse

_TRANSFER = re.compile(rf"(?P<way>ld|st)(?P<space>[glp])\.(?P<type>{'|'.join(TYPES)})")
_ADDRESS = re.compile(r"[glp]\[(?P<register>r\d+\.[xyzw])(?P<offset>[+-]\d+)?\]")
_TEXTURE_READ = re.compile(r"\((?P<type>f32|f16)\)\((?P<lanes>[xyzw]+)\)(?P<first>\S+) (\S+) s#(\d+) t#(\d+)")
# Mesa prints .1d for a bit that the 630 does not have. The coordinates are a pair all the same.
_TEXTURE_READS = ("isam", "isam.1d")
_IMAGE_WRITES = {f"stib.b.typed.2d.{name}.4.imm": TYPES[name] for name in ("f32", "f16")}


@dataclass
class Transfers:
    """Writes transfers as C, and notes the slots that the kernel uses."""

    spell: Operands
    windows: int = 0
    samplers: set[int] = field(default_factory=set)
    textures: set[int] = field(default_factory=set)
    images: set[int] = field(default_factory=set)

    def statement(self, instruction: Instruction) -> str | None:
        """The instruction as C, or None if it is not a transfer."""
        if instruction.flags or instruction.repeats > 1:
            return None
        if transfer := _TRANSFER.fullmatch(instruction.name):
            return self._transfer(instruction, transfer)
        if instruction.name in _TEXTURE_READS:
            return self._texture_read(instruction)
        if instruction.name in _IMAGE_WRITES:
            return self._image_write(instruction)
        return None

    def _transfer(self, instruction: Instruction, transfer: re.Match[str]) -> str:
        *pair, count = instruction.operands
        value, place = pair if transfer["way"] == "ld" else reversed(pair)
        if not (address := _ADDRESS.fullmatch(place)) or not count.isdecimal():
            raise Unknown
        bits = TYPES[transfer["type"]].bits
        # The type decides between the full and the half registers, whichever Mesa prints.
        registers = self._run(parse(value)._replace(half=bits < 32), int(count))
        low, high = self._run(parse(address["register"]), 2)
        offset, size = address["offset"] or "", len(registers) * bits // 8
        if transfer["space"] == "g":
            pointer = f"GLOBAL({self.windows}, ((u64){high} << 32 | {low}){offset}, {size})"
            self.windows += 1
        else:
            pointer = f"{'LOCAL' if transfer['space'] == 'l' else 'PRIVATE'}({low}{offset}, {size})"
        form = "{0} = at[{1}];" if transfer["way"] == "ld" else "at[{1}] = {0};"
        moves = " ".join(form.format(register, lane) for lane, register in enumerate(registers))
        return f"{{ loose_u{bits} *at = {pointer}; {moves} }}"

    def _texture_read(self, instruction: Instruction) -> str:
        if not (parts := _TEXTURE_READ.fullmatch(" ".join(instruction.operands))):
            raise Unknown
        *_, coordinates, sampler, texture = parts.groups()
        x, y = self._coordinates(coordinates)
        self.samplers.add(int(sampler))
        self.textures.add(int(texture))
        first, moves = parse(parts["first"]), []
        for lane in map("xyzw".index, parts["lanes"]):
            value = f"at[{lane}]" if parts["type"] == "f32" else f"HALF_BITS(FLOAT(at[{lane}]))"
            moves.append(f"{self.spell.register(first.after(lane))} = {value};")
        return f"{{ const u32 *at = TEXEL({texture}, {x}, {y}); {' '.join(moves)} }}"

    def _image_write(self, instruction: Instruction) -> str:
        value, coordinates, slot = instruction.operands
        if not slot.isdecimal():
            raise Unknown
        self.images.add(int(slot))
        x, y = self._coordinates(coordinates)
        first = parse(value)._replace(half=_IMAGE_WRITES[instruction.name].bits < 32)
        lanes = ", ".join(self.spell.value(first.after(lane), ValueKind.FLOAT) for lane in range(4))
        return f"launch->write_texel(&launch->images[{slot}], {x}, {y}, {lanes});"

    def _coordinates(self, text: str) -> list[str]:
        if (first := parse(text)).half:
            raise Unknown
        return self._run(first, 2)

    def _run(self, first: Operand, count: int) -> list[str]:
        return [self.spell.register(first.after(step)) for step in range(count)]
