"""Refuses by name an ONNX file that this tinygrad would misread, freeze or stumble over.

None of this makes a tensor, so it can run inside a host's script without changing what that writes.
"""

import functools
import importlib
import importlib.util
import traceback
from collections.abc import Iterator
from typing import Any

from prebuilt.errors import PrebuiltError
from prebuilt.inputs import onnx_schema
from prebuilt.onnx import onnx_graph, onnx_storage
from prebuilt.onnx.onnx_graph import Graph, Node
from prebuilt.storage.files import StrPath
from prebuilt.worker import compat

WITHOUT_NODE = "export the model without that node, or update tinygrad"
_UPDATE = "export the model without it, or update tinygrad"
_UP_TO_NODE = "a pickle has fixed shapes, so export the model up to that node, and do the rest in the caller"
# The size of their results depends on the values of these arguments.
_SIZED_BY = {"NonZero": (0,), "Compress": (1,), "Unique": (0,), "NonMaxSuppression": (0, 1)}


@functools.cache
def frontend() -> Any:
    """tinygrad's ONNX module, which has moved."""
    has_moved = importlib.util.find_spec("tinygrad.nn.onnx")
    return importlib.import_module("tinygrad.nn.onnx" if has_moved else "tinygrad.frontend.onnx")


def check_file(path: StrPath) -> Graph:
    graph, reader = onnx_graph.read(path), frontend()
    for node, arguments in onnx_graph.flow(graph, graph.inputs).arguments:
        if source := _source_of(arguments, _SIZED_BY.get(node.op, ())):
            raise PrebuiltError(f"its input {source} decides the shape of the result of the {node}", _UP_TO_NODE)
    _check_operators(graph, reader)
    _check_types(graph, reader)
    if habit := onnx_storage.first_habit(path):
        raise PrebuiltError(
            f"{habit.description}, which tinygrad misreads",
            "save the model with the onnx package, each constant made by onnx.numpy_helper.from_array",
        )
    check_fixed_arguments(graph)
    return graph


def check_fixed_arguments(graph: Graph) -> None:
    """An axis, offset or shape keeps the value that it had at capture, so no input may decide one."""
    for node, arguments in onnx_graph.flow(graph, graph.inputs).arguments:
        for position in frontend().required_input_python_consts.get(node.op, ()):
            if position in arguments:
                raise PrebuiltError(
                    f"its input {arguments[position]} decides argument {position + 1} of a {node}, which tinygrad "
                    "fixes when it compiles",
                    "export the model with a constant there",
                )


def _source_of(arguments: dict[int, str], positions: tuple[int, ...]) -> str:
    return next((arguments[position] for position in positions if position in arguments), "")


def _check_operators(graph: Graph, reader: Any) -> None:
    nodes = list(onnx_graph.nodes_in(graph))
    domains = {"", *(domain.value for domain in reader.Domain)}
    for node in nodes:
        if node.is_function:
            raise PrebuiltError(
                f"its {node} calls a function that the file defines, and tinygrad reads no functions",
                "save the result of onnx.inliner.inline_local_functions(model)",
            )
        if node.domain not in domains:
            raise PrebuiltError(f"this tinygrad does not support the domain {node.domain}, of the {node}", _UPDATE)
    if unsupported := {node.op: node for node in reversed(nodes) if node.op not in reader.onnx_ops}:
        listed = ", ".join(f"{op} (the {node})" for op, node in sorted(unsupported.items()))
        raise PrebuiltError(f"this tinygrad does not support the operator {listed}", _UPDATE)
    attribute_types = set(map(int, reader.AttributeType))
    for node in nodes:
        for name, kind in node.attribute_types.items():
            if kind not in attribute_types:
                raise PrebuiltError(f"this tinygrad cannot read the attribute {name} of the {node}", _UPDATE)


def _check_types(graph: Graph, reader: Any) -> None:
    """A sequence or an optional, whose type is 0 here, is left to tinygrad."""
    known = {0, *map(int, reader.OnnxDataType)}
    for each in onnx_graph.graphs_in(graph):
        for name, number in (each.element_types | {f"the {node}": node.element_type for node in each.nodes}).items():
            if number not in known:
                kind = onnx_schema.type_name(number)
                raise PrebuiltError(f"this tinygrad does not support the type {kind}, of {name}", _UPDATE)


def varying_branches(graph: Graph) -> list[tuple[Node, str]]:
    """Each If whose condition depends on an input, with that input."""
    return [(node, found[0]) for node, found in onnx_graph.flow(graph, graph.inputs).arguments if node.op == "If"]


def check_branches(graph: Graph, runner: Any) -> None:
    """After a call. Where an If's branches differ in shape, tinygrad keeps the one that was taken at capture."""
    for node, source in varying_branches(graph):
        for parsed in _parsed_nodes(runner):
            if list(parsed.outputs) == node.outputs and parsed.op == node.op:
                then, otherwise = (_output_shapes(parsed.opts[name]) for name in ("then_branch", "else_branch"))
                if then != otherwise:
                    raise PrebuiltError(
                        f"its input {source} decides whether the {node} gives the shapes {then} or {otherwise}",
                        _UP_TO_NODE,
                    )


def _parsed_nodes(runner: Any) -> Iterator[Any]:
    for node in runner.graph_nodes:
        yield node
        for option in node.opts.values():
            if isinstance(option, type(runner)):
                yield from _parsed_nodes(option)


def _output_shapes(branch: Any) -> list[tuple[int, ...]]:
    return [tuple(branch.graph_values[name].shape) for name in branch.graph_outputs]


def explain(graph: Graph, error: Exception, runner: Any, cure: str = WITHOUT_NODE) -> None:
    """When a call of the runner has failed at a node, raises an error that names it."""
    node = _failing_node(graph, error)
    if node is None or isinstance(error, PrebuiltError) or compat.known_cause(error):
        return
    traceback.print_exception(error)
    if type(error).__name__ == "JitError":
        check_branches(graph, runner)
        raise PrebuiltError(
            f"tinygrad works out the shape of the result of the {node} from values, which it cannot read while it "
            "captures",
            "fold the model's constants, as onnxruntime's basic optimisation does, and export it again",
        ) from None
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    raise PrebuiltError(f"tinygrad cannot run the {node} ({cause})", cure) from None


def _failing_node(graph: Graph, error: Exception) -> Node | None:
    """The node that the innermost runner had reached."""
    call = frontend().OnnxRunner.__module__, "__call__"
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == call and (parsed := frame.f_locals.get("node")):
            return next((node for node in onnx_graph.nodes_in(graph) if node.outputs == list(parsed.outputs)), None)
    return None
