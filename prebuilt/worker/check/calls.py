"""A call of a JIT as plain data, so that it can be made again with other values or in another process.

What the observer uses, `describe` and `contents`, makes no tensor and runs no kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tinygrad.tensor import Tensor

from prebuilt.jobs.tasks.measuring import Input


class Unrepeatable(Exception):
    """The call cannot be made again; the text says why."""


class Expected(NamedTuple):
    """An input as a captured JIT describes it."""

    view: Any
    variables: tuple[Any, ...]
    dtype: Any
    device: str

    @property
    def shape(self) -> tuple[Any, ...]:
        """() where it is flat."""
        if not hasattr(self.view, "op"):
            return tuple(self.view.shape)
        return tuple(self.view.marg) if self.view.op.name == "RESHAPE" else ()


class Slot(NamedTuple):
    """Stands among the arguments for the input with this number."""

    number: int


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[Input, ...]

    def mapped(self, change: Callable[[Any], Any]) -> "Call":
        """Changes each argument, and each item of one that is a container: tinygrad looks no deeper for inputs."""

        def changed(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: change(item) for key, item in value.items()}
            if isinstance(value, list | tuple) and not isinstance(value, Slot):
                return getattr(type(value), "_make", type(value))(map(change, value))
            return change(value)

        kwargs = {name: changed(value) for name, value in self.kwargs.items()}
        return Call(tuple(map(changed, self.args)), kwargs, self.inputs)

    def portable(self) -> "Call":
        """Without the script's own objects, which a captured JIT never looks at."""
        return self.mapped(lambda value: value if isinstance(value, Slot) else None)

    def run(self, function: Callable[..., Any], tensors: Sequence[Any]) -> dict[str, Any]:
        filled = self.mapped(lambda value: tensors[value.number] if isinstance(value, Slot) else value)
        result = function(*filled.args, **filled.kwargs)
        if returned := _returned(result):
            Tensor.realize(*returned.values())
        return self.results(result, tensors)

    def results(self, result: Any, tensors: Sequence[Any]) -> dict[str, Any]:
        """Every tensor that the function returned or could have changed, by a name for messages."""
        arguments = {f"argument {each.name}": tensor for each, tensor in zip(self.inputs, tensors, strict=True)}
        return _returned(result) | arguments

    def tensors(self, buffers: Sequence[Any], expected: Sequence[Expected]) -> list[Any]:
        """New inputs from flat arrays. Early tinygrads expect none of those that are in containers."""
        made = []
        for number, (each, values) in enumerate(zip(self.inputs, buffers, strict=True)):
            flat = Tensor(values.copy(), device=each.device).realize()
            made.append(_viewed(flat, expected[number].view) if number < len(expected) else flat.reshape(each.shape))
        return made


def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, list[Any]]:
    """The call, and its tensors in the order in which tinygrad numbers them."""
    named = [(str(name), value) for name, value in (*enumerate(args), *sorted(kwargs.items()))]
    for name, value in (*enumerate(args), *kwargs.items()):
        named += [(f"{name}[{key!r}]", item) for key, item in _items(value)]
    if any(type(value).__name__ == "UOp" for _, value in named):
        raise Unrepeatable("it takes a symbolic variable")
    slots: dict[int, Slot] = {}
    inputs: list[Input] = []
    tensors: list[Any] = []
    for name, value in named:
        if type(value) is Tensor and id(value) not in slots:
            slots[id(value)] = Slot(len(tensors))
            inputs.append(_input(name, value))
            tensors.append(value)
    return Call(args, kwargs, tuple(inputs)).mapped(lambda value: slots.get(id(value), value)), tensors


def _input(name: str, tensor: Any) -> Input:
    if not isinstance(tensor.device, str):
        raise Unrepeatable(f"its argument {name} is spread over several devices")
    if not all(isinstance(size, int) for size in tensor.shape):
        raise Unrepeatable(f"its argument {name} has a symbolic shape")
    if not (form := getattr(tensor.dtype, "base", tensor.dtype).fmt):
        raise Unrepeatable(f"its argument {name} is {tensor.dtype.name}, which numpy lacks")
    buffer = tensor.uop.base.realized
    return Input(name, tuple(tensor.shape), tensor.numel() if buffer is None else buffer.size, form, tensor.device)


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list | tuple):
        yield from value.items() if isinstance(value, dict) else enumerate(value)


def _returned(result: Any, name: str = "result") -> dict[str, Any]:
    if isinstance(result, Tensor):
        return {name: result}
    return {
        place: tensor for key, item in _items(result) for place, tensor in _returned(item, f"{name}[{key!r}]").items()
    }


def contents(tensor: Any) -> bytearray | None:
    """The bytes of a tensor's whole buffer. None if it has none, or only borrows memory that may be gone by now."""
    buffer = tensor.uop.base.realized
    if buffer is None or not isinstance(tensor.device, str) or getattr(buffer.base.options, "external_ptr", None):
        return None
    data = bytearray(buffer.nbytes)
    if data:
        buffer.ensure_allocated().allocator._copyout(memoryview(data), buffer._buf)
    return data


def is_whole(tensor: Any) -> bool:
    """Whether a tensor's values are its buffer's, in order."""
    uop = tensor.uop
    while uop.op.name == "RESHAPE" or (uop.op.name == "VIEW" and uop.st.contiguous):
        uop = uop.src[0]
    return uop is tensor.uop.base and uop.realized is not None and uop.realized.size == tensor.numel()


def expected_by(captured: Any) -> list[Expected]:
    described = getattr(captured, "expected_input_info", None) or getattr(captured, "expected_st_vars_dtype_device", ())
    return [Expected(*each) for each in described]


def _viewed(flat: Any, view: Any) -> Any:
    base = flat.uop.base
    if not hasattr(view, "op"):  # before 0.12, a ShapeTracker
        return flat.reshape(view.shape) if view.contiguous and view.size == flat.numel() else Tensor(base.view(view))
    return Tensor(_onto(view, base), device=flat.device)


def _onto(view: Any, base: Any) -> Any:
    """A view is a chain of movements that ends in a placeholder."""
    if view.op.name == "NOOP":
        return base
    return view.replace(dtype=base.dtype, src=(_onto(view.src[0], base), *view.src[1:]))
