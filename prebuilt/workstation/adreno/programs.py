"""Hooks on the way from a lowered kernel to a loaded program: from 0.13 a UOp, before a CompiledRunner."""

import dataclasses
from collections.abc import Callable
from typing import Any

from prebuilt.worker import compat
from prebuilt.worker.compat import Kernel, Size
from prebuilt.workstation.adreno import placeholders
from prebuilt.workstation.adreno.donors import Donor, Donors

Loaded = Callable[[Kernel, Any], None]
Chooser = Callable[[str, Size, int], Size]


def install(realize: Any, loaded: Loaded, choose: Chooser, donors: Donors) -> None:
    """Call `loaded` with each kernel and tinygrad's QCOMProgram for it, and give each placeholder its donor.

    Use `choose(name, global size, thread limit)` where tinygrad would time work-group sizes on the GPU.
    Donors come in after lowering, so the kernel cache never holds one.
    """

    def donor_for(kernel: Kernel) -> Donor | None:
        return donors.find(kernel.source) if placeholders.is_placeholder(kernel.binary) else None

    hook = _hook_uops if hasattr(realize, "pm_optimize_local_size") else _hook_runners
    hook(realize, loaded, choose, donor_for)


def _hook_uops(realize: Any, loaded: Loaded, choose: Chooser, donor_for: Callable[[Kernel], Donor | None]) -> None:
    load, search = realize.get_runtime, realize.pm_optimize_local_size.rewrite

    def get_runtime(device: str, lowered: Any, *args: Any, **kwargs: Any) -> Any:
        program = load(device, lowered, *args, **kwargs)
        if device == "QCOM":
            loaded(compat.kernel_of(lowered), program)
        return program

    def rewrite(call: Any, *context: Any) -> Any:
        if call.op.name != "CALL" or call.src[0].op.name != "PROGRAM" or call.src[1].device != "QCOM":
            return search(call, *context)
        lowered = call.src[0]
        if donor := donor_for(compat.kernel_of(lowered)):
            given = {"SOURCE": donor.source, "BINARY": donor.binary}
            parts = tuple(part.replace(arg=given.get(part.op.name, part.arg)) for part in lowered.src)
            lowered = lowered.replace(src=parts, arg=dataclasses.replace(lowered.arg, name=donor.name))
            call = call.replace(src=(lowered, *call.src[1:]))
        program, work = get_runtime("QCOM", lowered), lowered.arg.global_size
        if lowered.arg.local_size is None and all(isinstance(size, int) for size in work):
            tuned = donor and donor.local_size
            realize.local_size_cache[lowered.key] = tuned or choose(program.name, work, program.max_threads)
        sized = search(call, *context)
        return call if sized is None and donor else sized

    realize.get_runtime, realize.pm_optimize_local_size.rewrite = get_runtime, rewrite


def _hook_runners(realize: Any, loaded: Loaded, choose: Chooser, donor_for: Callable[[Kernel], Donor | None]) -> None:
    initialise = realize.CompiledRunner.__init__

    def runners_kernel(runner: Any) -> Kernel:
        return compat.kernel_of(runner.p)._replace(binary=getattr(runner, "lib", None) or runner.p.lib)

    def hooked(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if self.p.device != "QCOM":
            return
        if donor := donor_for(runners_kernel(self)):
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
        loaded(runners_kernel(self), self._prg)

    realize.CompiledRunner.__init__ = hooked
