"""The names by which agreement cuts up a model's outputs."""

from pathlib import Path

from prebuilt.scan import onnx
from prebuilt.tasks.samples import Outputs
from prebuilt.worker.metadata import output_slices


def read(request: Path) -> Outputs:
    graph = onnx.read(request)
    slices = output_slices(graph) if "output_slices" in graph.properties else {}
    return Outputs(next(iter(graph.outputs)), {name: [cut.start, cut.stop, cut.step] for name, cut in slices.items()})
