"""tinygrad's ONNX module, and what an OnnxRunner keeps."""

import functools
import importlib
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from prebuilt.internals import lacking, relying

MODULES = ("tinygrad.nn.onnx", "tinygrad.frontend.onnx")


class Supported(NamedTuple):
    operators: set[str]
    domains: set[str]
    attribute_types: set[int]
    element_types: set[int]


@functools.cache
def module() -> Any:
    for name in MODULES:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not name.startswith(str(error.name)):
                raise
    raise lacking("OnnxRunner")


@relying()
def supported() -> Supported:
    onnx = module()
    domains = {domain.value for domain in onnx.Domain}
    return Supported(set(onnx.onnx_ops), domains, set(map(int, onnx.AttributeType)), set(map(int, onnx.OnnxDataType)))


@relying()
def fixed_arguments() -> Mapping[str, tuple[int, ...]]:
    """By operator, the positions of the arguments whose values tinygrad reads as it compiles."""
    return dict(module().required_input_python_consts)


def keeps(dtype: Any) -> bool:
    """Whether the runner keeps a weight's dtype. Some convert the types that the device lacks."""
    return bool(getattr(module(), "is_dtype_supported", lambda _: True)(dtype))


@relying()
def declared_inputs(runner: Any) -> dict[str, tuple[tuple[Any, ...], Any]]:
    """The shape and the dtype of each input."""
    return {name: (tuple(value.shape), value.dtype) for name, value in runner.graph_inputs.items()}


@relying()
def constants(runner: Any) -> list[Any]:
    from tinygrad import Tensor

    attributes = (value for node in runner.graph_nodes for value in node.opts.values())
    return [each for each in (*runner.graph_values.values(), *attributes) if isinstance(each, Tensor)]


@relying()
def give_weights(runner: Any, weights: Mapping[str, Any]) -> None:
    runner.graph_values.update(weights)
    for name in weights:
        runner.graph_inputs.pop(name, None)  # old exporters list weights as inputs


class _Sizes(dict[str, int]):
    def setdefault(self, name: str, size: int, /) -> int:
        return size if name == "?" else super().setdefault(name, size)


def let_unnamed_dimensions_differ(runner: Any) -> None:
    """Let dimensions named `?` have different sizes.

    A runner otherwise gives all dimensions of one name the same size.
    """
    if hasattr(runner, "variable_dims"):
        runner.variable_dims = _Sizes()


@relying()
def has_branches(runner: Any) -> bool:
    return any(node.op == "If" for node in runner.graph_nodes)


@relying()
def branch_shapes(runner: Any, outputs: list[str]) -> list[list[tuple[int, ...]]]:
    """The shapes that each branch gave in the last call, for the If node that has these outputs."""
    nodes = (node for each in _with_branches(runner) for node in each.graph_nodes)
    ifs = (node for node in nodes if node.op == "If" and list(node.outputs) == outputs)
    branches = (node.opts[name] for node in ifs for name in ("then_branch", "else_branch"))
    return [[tuple(branch.graph_values[name].shape) for name in branch.graph_outputs] for branch in branches]


@relying()
def outputs_of_failing_node(error: Exception) -> list[str] | None:
    """The outputs of the ONNX node at which the innermost runner raised."""
    call = module().OnnxRunner.__module__, "__call__"
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == call and (node := frame.f_locals.get("node")):
            return list(node.outputs)
    return None


@relying()
def forget_constants(runner: Any) -> None:
    """Clear the axes and offsets that the runner cached in its first call, or it would freeze an input just as the JIT
    does.
    """
    for each in _with_branches(runner):
        remembered = getattr(each, "_python_const_cache", {})
        for name in remembered.keys() - getattr(each, "const_names", set()):
            del remembered[name]


@relying()
def forget_results(runner: Any) -> None:
    """Drop the runner's results.

    In some tinygrads, a loaded JIT returns its original's result while that is still alive.
    """
    computed = {name for each in _with_branches(runner) for node in each.graph_nodes for name in node.outputs}
    for each in _with_branches(runner):
        for name in computed.union(runner.graph_inputs) - {""}:
            each.graph_values.pop(name, None)


def _with_branches(runner: Any) -> Iterator[Any]:
    """The runner, and the runners of its If branches."""
    yield runner
    for node in runner.graph_nodes:
        for option in node.opts.values():
            if hasattr(option, "graph_nodes"):
                yield from _with_branches(option)
