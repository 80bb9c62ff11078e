"""The default comparison with onnxruntime, at a limit so loose that only a wrong result fails."""

from typing import NamedTuple

import numpy as np

from prebuilt.errors import PrebuiltError
from prebuilt.inputs import onnx_schema
from prebuilt.onnx import onnx_graph
from prebuilt.onnx.onnx_graph import Graph, Node
from prebuilt.receipts import agreement
from prebuilt.records.built import Precision
from prebuilt.samples.rows import Array, Arrays
from prebuilt.storage.files import StrPath

# A rounding error before one of these can move its result by any amount.
_STEPS = {
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "Floor", "Ceil", "Round", "Sign", "Mod", "Binarizer", "ThresholdedRelu"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shrink"),
}
_QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear"}
_STRAYS = 0.01  # the share of an output's values that may be far off: a few are ill-conditioned in any large output
_STRAYS_AFTER_STEP = 0.5


class Opinion(NamedTuple):
    agrees: bool
    doubt: str = ""  # set if the result neither agrees nor is clearly wrong


def compare(path: StrPath, actual: list[Arrays], reference: list[Arrays], is_half: bool) -> Opinion:
    """Raise if an output of the model at `path` is wrong on at least two inputs, since one may be unlucky."""
    graph = onnx_graph.read(path)
    is_quantised = any(node.op in _QUANTISERS for node in onnx_graph.nodes_in(graph))
    precision = Precision.INT8 if is_quantised else Precision.FLOAT16 if is_half else Precision.FLOAT32
    doubt = ""
    for name in actual[0]:
        pairs = list(zip(actual, reference, strict=True))
        shares = sorted(_share_far_off(name, ours[name], theirs[name], precision) for ours, theirs in pairs)
        if (share := shares[-2:][0]) <= _STRAYS:
            continue
        finding = f"{share:.0%} of the values of its output {name} are far from onnxruntime's"
        if name not in _after_steps(graph) or (precision is Precision.FLOAT32 and share > _STRAYS_AFTER_STEP):
            raise PrebuiltError(
                f"{finding}, so tinygrad computes this model wrongly",
                "try other flags or another tinygrad, or export the model with a newer operator set",
            )
        doubt = f"{finding}, which rounding before a ranking or a threshold can cause; qualify it on real samples"
    return Opinion(not doubt, doubt)


def _share_far_off(name: str, actual: Array, reference: Array, precision: Precision) -> float:
    if actual.size != reference.size:
        raise PrebuiltError(
            f"its output {name} has the shape {actual.shape}, and onnxruntime's has {reference.shape}",
            "try another tinygrad, or export the model with a newer operator set",
        )
    ours, theirs = (array.astype(np.float64).ravel() for array in (actual, reference))
    near = within(ours, theirs, agreement.GROSS[precision].error, agreement.DEFAULTS[precision].error / 10)
    return float(np.mean(~(near | np.isnan(theirs))))


def within(actual: Array, reference: Array, relative: float, absolute: float = 0) -> Array:
    """Whether each value is near the reference's, relative to that value and the array's RMS. Infinities must match."""
    is_finite = np.isfinite(reference)
    size = np.abs(np.where(is_finite, reference, 0).astype(np.float64))
    scale = size + np.sqrt(np.sum(size**2) / max(is_finite.sum(), 1))
    with np.errstate(invalid="ignore"):
        near = np.abs(actual.astype(np.float64) - reference) <= relative * scale + absolute
    return np.asarray(near | (actual == reference))


def _after_steps(graph: Graph) -> set[str]:
    varying = onnx_graph.flow(graph, graph.inputs).arguments
    return onnx_graph.flow(graph, [name for node, _ in varying if _is_step(node) for name in node.outputs]).outputs


def _is_step(node: Node) -> bool:
    return node.op in _STEPS or (node.op == "Cast" and "float" not in onnx_schema.type_name(node.element_type))
