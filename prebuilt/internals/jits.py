"""What a captured JIT holds: its inputs, its graph of calls, and its buffers."""

from typing import Any, NamedTuple

from prebuilt import internals
from prebuilt.errors import Misfit
from prebuilt.internals import relying
from prebuilt.internals.buffer_numbers import BITS, number_of, width

NAMES_IN_A_PICKLE = (b"TinyJit", b"CapturedJit")  # a pickle that holds a JIT has one of these


class Expected(NamedTuple):
    """An input as a captured JIT describes it."""

    name: str | int | None  # None for one in a container
    shape: tuple[Any, ...]  # () where it is flat
    dtype: Any
    device: str
    view: Any  # how the tensor lies in its buffer
    is_symbolic: bool


def saved_part(jit: Any) -> Any:
    """The part of a JIT that is pickled, inside it or alone. None before the capture."""
    return getattr(jit, "captured", jit)


def capture_class() -> type | None:
    return internals.find("CapturedJit")  # type: ignore[no-any-return]


def is_capture(value: object) -> bool:
    return type(value).__name__ == "CapturedJit" and type(value).__module__.startswith("tinygrad.")


@relying()
def around(jit_class: type, capture: Any) -> Any:
    """A JIT that runs a capture which was saved by itself."""
    return jit_class(None, capture)


@relying()
def is_from_another_process(jit: Any) -> bool:
    """Whether the JIT was loaded from another process's pickle, which shows as a ticket in every buffer's number."""
    numbers = [number for uop in nodes(graph(jit)) if (number := number_of(uop)) is not None]
    return bool(numbers) and all(width(number) > BITS for number in numbers)


def is_refusal(error: Exception) -> bool:
    """Whether a JIT raised this because its arguments are not like those that it was captured with."""
    return type(error).__name__ == "JitError" or "args mismatch" in str(error)


def pickles_reference_counts(jit: Any) -> bool:
    """Whether the JIT holds bare buffers, whose pickles include a count of the tensors that refer to them."""
    return hasattr(jit, "add") or hasattr(jit, "add_buffer")


@relying()
def expected_inputs(jit: Any) -> list[Expected]:
    captured = jit.captured
    is_older = hasattr(captured, "expected_st_vars_dtype_device")
    described = captured.expected_st_vars_dtype_device if is_older else captured.expected_input_info
    names = dict(enumerate(captured.expected_names))
    return [
        Expected(names.get(number), _shape(view), dtype, device, view, bool(variables))
        for number, (view, variables, dtype, device) in enumerate(described)
    ]


def _shape(view: Any) -> tuple[Any, ...]:
    if hasattr(view, "views"):  # a ShapeTracker
        return tuple(view.shape)
    return tuple(view.marg) if view.op is ops().RESHAPE else ()


def ops() -> Any:
    return internals.require("Ops")


def listed_batches(jit: Any) -> list[list[Any]] | None:
    """The calls of a JIT that keeps them in a list, grouped as they are submitted. None for one that keeps a graph."""
    listed = getattr(jit.captured, "jit_cache", None)
    return None if listed is None else [getattr(call.prg, "jit_cache", [call]) for call in listed]


def listed_calls(jit: Any) -> list[Any] | None:
    batches = listed_batches(jit)
    return None if batches is None else [call for batch in batches for call in batch]


def graph(jit: Any) -> Any:
    """The JIT's graph as it is saved, before it is linked to a device's queues."""
    return jit.captured._linear if "_linear" in vars(jit.captured) else jit.captured.linear


def nodes(root: Any) -> list[Any]:
    """The graph's nodes, without those inside its kernels."""
    kernels = (getattr(ops(), "PROGRAM", None), ops().SINK)
    return list(root.toposort(gate=lambda uop: uop.op not in kernels))


def kernel_calls(jit: Any) -> list[Any]:
    kernels, call = (ops().PROGRAM, ops().SINK), ops().CALL
    return [uop for uop in nodes(graph(jit)) if uop.op is call and uop.src[0].op in kernels]


@relying()
def kernel_names(jit: Any) -> tuple[str, ...]:
    """The kernels' names. This avoids their cached properties, which would be pickled with them once read."""
    if (calls := listed_calls(jit)) is not None:
        return tuple(call.prg.p.name for call in calls if hasattr(call.prg, "p"))
    bodies = (call.src[0] for call in kernel_calls(jit))
    return tuple(getattr(body.arg, "name", None) or body.src[0].arg.name for body in bodies)


@relying()
def buffers(jit: Any) -> list[Any]:
    """The base buffers that it holds, with data or without."""
    if (calls := listed_calls(jit)) is not None:
        found = [buffer for call in calls for buffer in call.bufs if buffer is not None]
    else:
        held = (*nodes(graph(jit)), *getattr(jit.captured, "_externs", ()))
        found = [uop.buffer for uop in held if uop.op is ops().BUFFER]
    return list({id(buffer.base): buffer.base for buffer in found}.values())


@relying()
def scratch(jit: Any) -> list[Any]:
    """The buffers that were saved without data. The JIT must be loaded, and not yet called."""
    if listed_calls(jit) is None and any(uop.op.name == "ALLOC" for uop in nodes(graph(jit))):
        raise Misfit("this tinygrad gives a JIT its scratch memory where we cannot reach it")
    return [buffer for buffer in buffers(jit) if not buffer.is_allocated() and buffer.device not in ("NPY", "PYTHON")]


@relying()
def result(jit: Any) -> Any:
    return jit.captured.ret


@relying()
def result_buffers(jit: Any) -> list[Any]:
    """The output buffers of a model's JIT, which returns a tensor or a dict of them."""
    returned = result(jit)
    return [tensor.uop.base.buffer for tensor in (returned.values() if isinstance(returned, dict) else [returned])]


@relying()
def weigh_and_free(jit: Any) -> tuple[str, int, int, int]:
    """Its device, and the bytes of its weights, of its scratch memory, and of the part of that which was saved."""
    held = [buffer for buffer in buffers(jit) if buffer.device != "NPY"]
    saved = sum(buffer.nbytes for buffer in held if buffer.is_allocated())
    jit.captured.free_intermediates()
    weights = sum(buffer.nbytes for buffer in held if buffer.is_allocated())
    return held[0].device if held else "", weights, sum(buffer.nbytes for buffer in held) - weights, saved - weights


def compile_absent_binaries(jit: Any) -> None:
    """Compile the CPU binaries that a retargetable JIT is saved without."""
    try:
        with relying():
            bodies = [call.src[0] for call in kernel_calls(jit)] if "_linear" in vars(jit.captured) else []
            is_retargetable = any(body.op is ops().PROGRAM and not has_binary(body) for body in bodies)
    except Misfit:
        return  # most JITs need nothing of this
    if is_retargetable:
        jit.captured._linear = internals.require("lower_and_compile")(jit.captured._linear)


def has_binary(program: Any) -> bool:
    return bool(program.src) and isinstance(program.src[-1].arg, bytes)
