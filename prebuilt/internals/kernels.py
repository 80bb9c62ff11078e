"""A JIT's kernels: their code, their launch sizes, and the device's programs for them."""

from typing import Any, NamedTuple

from prebuilt import internals
from prebuilt.internals import jits, relying

Size = tuple[int, ...]


class Kernel(NamedTuple):
    name: str
    binary: bytes
    source: str
    uops: list[Any]
    groups: tuple[float, ...]
    local_size: Size | None


def of_program(program: Any) -> Kernel:
    """A program is a UOp, or a specification that lists its UOps."""
    if hasattr(program, "uops"):
        return Kernel(
            program.function_name,
            getattr(program, "lib", None) or b"",
            program.src,
            program.uops,
            tuple(program.global_size or ()),
            program.local_size and tuple(program.local_size),
        )
    parts, info = {part.op.name: part for part in program.src}, program.arg
    return Kernel(
        info.function_name,
        parts["BINARY"].arg,
        parts["SOURCE"].arg,
        list(parts["LINEAR"].src),
        info.global_size,
        info.local_size,
    )


def of_runner(runner: Any) -> Kernel:
    return of_program(runner.p)._replace(binary=getattr(runner, "lib", None) or runner.p.lib)


@relying()
def batches(jit: Any) -> list[list[Kernel]]:
    """The kernels in order, grouped as they are submitted. Some JITs are batched only after they are loaded."""
    if (listed := jits.listed_batches(jit)) is not None:
        runners = ([call.prg for call in batch if hasattr(call.prg, "p")] for batch in listed)
        return [list(map(of_runner, batch)) for batch in runners if batch]
    found, is_kernel = [], set(jits.kernel_calls(jit)).__contains__
    for call in jits.graph(jit).src:
        calls = call.src[0].src[0].src if call.src[0].arg == "graph" else [call]
        found.append([of_program(each.src[0]) for each in filter(is_kernel, calls)])
    return [batch for batch in found if batch]


def in_jits(*some: Any) -> list[Kernel]:
    return [kernel for jit in some for batch in batches(jit) for kernel in batch]


def thread_limits(jit: Any) -> list[tuple[Kernel, int | None]]:
    """Load each kernel on its device, which may refuse it, and return the most threads that it may have."""
    with relying():
        if (listed := jits.listed_calls(jit)) is not None:
            runners = [call.prg for call in listed if hasattr(call.prg, "p")]
            return [(of_runner(runner), getattr(runner._prg, "max_threads", None)) for runner in runners]
        calls = [(of_program(call.src[0]), call.src[1].device, call.src[0]) for call in jits.kernel_calls(jit)]
    with relying((AttributeError, TypeError)):  # any other error means that the device refused a kernel
        return [(kernel, getattr(_loaded(device, body), "max_threads", None)) for kernel, device, body in calls]


def _loaded(device: str, program: Any) -> Any:
    loaded = internals.require("get_runtime", "get_runner")(device, program)
    return getattr(loaded, "_prg", loaded)


def is_image(uop: Any) -> bool:
    """Whether a kernel parameter is a texture: told by its dtype, or by its shape."""
    return hasattr(uop.dtype, "shape") or (hasattr(uop.arg, "slot") and len(uop._shape or ()) == 3)


@relying()
def uses_images(kernel: Kernel) -> bool:
    return any(is_image(uop) for uop in kernel.uops if uop.op.name in ("PARAM", "DEFINE_GLOBAL"))
