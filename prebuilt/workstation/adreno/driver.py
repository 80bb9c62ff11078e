"""A stand-in for /dev/kgsl-3d0: ordinary memory, and a reader of the PM4 commands that tinygrad submits."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from prebuilt.internals.qcom import runtime
from prebuilt.workstation.adreno import placeholders
from prebuilt.workstation.adreno.gpu import Gpu
from prebuilt.workstation.adreno.launch import Block

ADRENO_630 = 0x06030001
# PM4 opcodes, as in Mesa's adreno_pm4.xml.
LOAD_STATE, EXEC_CS, RUN_OPENCL, WAIT_REG_MEM, EVENT_WRITE = 0x34, 0x33, 0x31, 0x3C, 0x46
# What LOAD_STATE loads for a compute shader, and the bytes in each unit of it.
COMPUTE_SHADER, CODE, CONSTANTS = 13, 0, 1
_UNIT_BYTES = {CODE: 128, CONSTANTS: 16}


def _word(address: int) -> ctypes.c_uint32:
    return ctypes.c_uint32.from_address(address)


class Driver:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.memory = gpu, gpu.memory
        self.submitted: deque[Iterator[bool]] = deque()
        self.fault: Exception | None = None

    def replace(self, ops_qcom: Any) -> None:
        answers: dict[str, Callable[..., Any]] = {
            "DRAWCTXT_CREATE": lambda **_: SimpleNamespace(drawctxt_id=1),
            "SETPROPERTY": lambda **_: None,
            "DEVICE_GETPROPERTY": self._describe,
            "GPUOBJ_ALLOC": lambda mmapsize, **_: SimpleNamespace(id=0, mmapsize=mmapsize),
            "GPUOBJ_FREE": lambda **_: None,
            "MAP_USER_MEM": lambda hostptr, len, **_: SimpleNamespace(gpuaddr=self.memory.map(hostptr, len)),
            "SHAREDMEM_FREE": lambda gpuaddr: self.memory.release(gpuaddr),
            "GPU_COMMAND": self._submit,
            "DEVICE_WAITTIMESTAMP_CTXTID": lambda **_: self._run(),
        }
        self.kgsl = runtime.replace_driver(ops_qcom, self, answers, placeholders.for_source)

    def __call__(self, path: str, flags: int) -> Driver:
        return self

    def mmap(self, start: int, size: int, *_: int) -> int:
        return self.memory.allocate(size)

    def munmap(self, address: int, size: int) -> None:
        self.memory.release(address)

    def _describe(self, value: int, **_: int) -> None:
        self.kgsl.struct_kgsl_devinfo.from_address(value).chip_id = ADRENO_630

    def _submit(self, **fields: Any) -> SimpleNamespace:
        commands = self.kgsl.struct_kgsl_command_object.from_address(fields["__payload"].cmdlist)
        words = (ctypes.c_uint32 * (commands.size // 4)).from_address(commands.gpuaddr)[:]
        self.submitted.append(self._execute(words))
        self._run()
        return SimpleNamespace(timestamp=0)

    def _run(self) -> None:
        """Run queued batches until one blocks. A batch can wait for a signal that is set only after it is submitted."""
        while self.submitted and not next(self.submitted[0], False):
            self.submitted.popleft()
        if self.fault:
            fault, self.fault = self.fault, None
            raise fault

    def _launch(self, registers: dict[int, int], loaded: dict[int, Block], counts: list[int]) -> None:
        """Launch a kernel.

        A fault is raised only once the queue has run, since tinygrad hangs at exit if signals stay unset.
        """
        groups = (counts[0], counts[1], counts[2]) if counts else None
        try:
            if not self.fault:
                self.gpu.launch(registers, loaded[CODE], loaded[CONSTANTS], groups)
        except Exception as fault:
            self.fault = fault

    def _execute(self, words: list[int]) -> Iterator[bool]:
        registers: dict[int, int] = {}
        loaded: dict[int, Block] = {}
        at = 0
        while at < len(words):
            header = words[at]
            writes_registers = header >> 28 == 4
            count = header & (0x7F if writes_registers else 0x3FFF)
            body, at = words[at + 1 : at + 1 + count], at + 1 + count
            opcode = header >> 16 & 0x7F
            if writes_registers:
                registers.update(enumerate(body, start=header >> 8 & 0x3FFFF))
            elif opcode == WAIT_REG_MEM:
                while _word(body[1] | body[2] << 32).value < body[3]:
                    yield True
            elif opcode == EVENT_WRITE and count == 4:
                _word(body[1] | body[2] << 32).value = body[3]
            elif opcode == LOAD_STATE and body[0] >> 18 & 15 == COMPUTE_SHADER:
                if (what := body[0] >> 14 & 3) in _UNIT_BYTES:
                    loaded[what] = Block(body[1] | body[2] << 32, (body[0] >> 22) * _UNIT_BYTES[what])
            elif opcode in (EXEC_CS, RUN_OPENCL):
                self._launch(registers, loaded, body[1:])
