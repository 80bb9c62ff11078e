"""Hooks on the way from a lowered kernel, which is a UOp or a CompiledRunner, to a loaded program."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from prebuilt.internals import kernels, relying
from prebuilt.internals.kernels import Kernel, Size
from prebuilt.internals.patching import Patches


class Donor(NamedTuple):
    name: str  # must stay with its binary, where tinygrad finds the arguments by this name's length
    source: str
    binary: bytes
    local_size: tuple[int, ...] | None


class Program:
    """A kernel as tinygrad has put it in the GPU's memory."""

    @relying()
    def __init__(self, loaded: Any) -> None:
        self._loaded = loaded  # kept alive, so that no other program gets its address
        self.address, self.max_threads = int(loaded.lib_gpu.va_addr), int(loaded.max_threads)
        self.code, self.immediates = bytes(loaded.image), bytes(getattr(loaded, "imm_vals", b""))
        # Mesa numbers the textures in the order of their first use, and drops those with none.
        self.texture_order: list[int] | None = getattr(loaded, "tex_to_image", None)

    @relying()
    def argument_offsets(self, sizes: list[int]) -> list[int]:
        """The offset in the constants of each parameter that is not an image, given their `sizes`."""
        if hasattr(self._loaded, "buf_offs"):
            return list(self._loaded.buf_offs)
        if hasattr(self._loaded, "buf_info"):
            return [argument.offset for argument in self._loaded.buf_info if not argument.type]
        offsets, end = [], self._loaded.buf_off  # Mesa's: one after another, each aligned to its size
        for size in sizes:
            offsets.append(end + -end % size)
            end = offsets[-1] + size
        return offsets


Loaded = Callable[[Kernel, Program], None]
Chooser = Callable[[str, Size, int], Size]
DonorFor = Callable[[Kernel], Donor | None]


@relying()
def install(realize: Any, loaded: Loaded, choose: Chooser, donor_for: DonorFor) -> None:
    """Call `loaded` with each kernel and its program, and put a kernel's donor in its place.

    Use `choose(name, global size, thread limit)` where tinygrad would time work-group sizes on the GPU.
    Donors come in after lowering, so the kernel cache never holds one.
    """
    hook = _hook_uops if hasattr(realize, "pm_optimize_local_size") else _hook_runners
    hook(realize, Patches(), loaded, choose, donor_for)


def _hook_uops(realize: Any, patches: Patches, loaded: Loaded, choose: Chooser, donor_for: DonorFor) -> None:
    load, search, sizes = realize.get_runtime, realize.pm_optimize_local_size.rewrite, realize.local_size_cache

    def get_runtime(device: str, lowered: Any, *args: Any, **kwargs: Any) -> Any:
        program = load(device, lowered, *args, **kwargs)
        if device == "QCOM":
            loaded(kernels.of_program(lowered), Program(program))
        return program

    def rewrite(call: Any, *context: Any) -> Any:
        if call.op.name != "CALL" or call.src[0].op.name != "PROGRAM" or call.src[1].device != "QCOM":
            return search(call, *context)
        lowered = call.src[0]
        if donor := donor_for(kernels.of_program(lowered)):
            given = {"SOURCE": donor.source, "BINARY": donor.binary}
            parts = tuple(part.replace(arg=given.get(part.op.name, part.arg)) for part in lowered.src)
            lowered = lowered.replace(src=parts, arg=dataclasses.replace(lowered.arg, name=donor.name))
            call = call.replace(src=(lowered, *call.src[1:]))
        program, work = get_runtime("QCOM", lowered), lowered.arg.global_size
        if lowered.arg.local_size is None and all(isinstance(size, int) for size in work):
            tuned = donor and donor.local_size
            sizes[lowered.key] = tuned or choose(program.name, work, program.max_threads)
        sized = search(call, *context)
        return call if sized is None and donor else sized

    patches.replace_everywhere(load, get_runtime)
    patches.set(realize.pm_optimize_local_size, "rewrite", rewrite)


def _hook_runners(realize: Any, patches: Patches, loaded: Loaded, choose: Chooser, donor_for: DonorFor) -> None:
    initialise = realize.CompiledRunner.__init__

    def hooked(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if self.p.device != "QCOM":
            return
        if donor := donor_for(kernels.of_runner(self)):
            spec = dataclasses.replace(self.p, name=donor.name, src=donor.source)
            if hasattr(spec, "lib"):
                initialise(self, dataclasses.replace(spec, lib=donor.binary))
            else:
                initialise(self, spec, donor.binary)
        if self.p.local_size is None and all(isinstance(size, int) for size in self.p.global_size):
            work = tuple(self.p.global_size)
            local = (donor and donor.local_size) or choose(self._prg.name, work, self._prg.max_threads)
            groups = [all // part if all % part == 0 else all / part for all, part in zip(work, local, strict=True)]
            self.p = dataclasses.replace(self.p, global_size=groups, local_size=list(local))
        loaded(kernels.of_runner(self), Program(self._prg))

    patches.set(realize.CompiledRunner, "__init__", hooked)
