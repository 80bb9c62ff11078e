"""The right answers for a sample set, from onnxruntime."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prebuilt.errors import PrebuiltError, missing_extra
from prebuilt.qualify import rows, samples
from prebuilt.qualify.figures import Figures
from prebuilt.scan import onnx
from prebuilt.tasks.measuring import SliceFigures
from prebuilt.tasks.samples import Compare, Compute, Prepare, Prepared, Stacks
from prebuilt.worker import loading, progress
from prebuilt.worker.metadata import output_slices


def session_for(source: Path) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise missing_extra("a set without this model's reference outputs", "onnxruntime", "qualify") from None
    options = onnxruntime.SessionOptions()
    # Its optimised INT8 kernels are further from the truth than quantisation is.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def outputs_of(source: Path, sample_set: samples.SampleSet) -> Iterator[rows.Arrays]:
    session, graph = session_for(source), onnx.read(source)
    for index, row in enumerate(sample_set):
        progress.detail(f"{index + 1} of {sample_set.count}")
        results = session.run(
            list(graph.outputs), {name: row[name].astype(v.dtype) for name, v in graph.inputs.items()}
        )
        outputs = dict(zip(graph.outputs, results, strict=True))
        samples.check_values(outputs, {}, f"the reference for sample {index}")
        yield outputs


def compute(request: Compute) -> Stacks:
    return _write_outputs(request.source, samples.SampleSet(request.samples), request.destination)


def _write_outputs(source: Path, sample_set: samples.SampleSet, destination: Path) -> Stacks:
    progress.phase("running onnxruntime")
    return Stacks(destination, rows.write(destination, "reference", sample_set.count, outputs_of(source, sample_set)))


def prepare(request: Prepare) -> Prepared:
    """A verified set and, given a model's digest, its reference outputs: saved ones if they are that model's."""
    source, metadata = request.source, request.metadata
    progress.phase("reading the samples")
    if source and metadata and "output_slices" in (graph := onnx.read(source)).properties:
        listed = loading.read_metadata(metadata)["output_slices"]
        for name, cut in output_slices(graph).items():
            if listed.get(name) != cut:
                raise PrebuiltError(f"the model's slice {name} is {cut}, and its metadata has {listed.get(name)}")
    sample_set = samples.prepare(request.samples, request.interface, request.scratch, request.input_name)
    manifest = sample_set.manifest
    if not request.model_digest:
        reference = None
    elif manifest.reference and manifest.reference.model == request.model_digest:
        reference = Stacks(sample_set.folder, manifest.reference.outputs)
    elif source:
        reference = _write_outputs(source, sample_set, request.scratch)
    else:
        raise PrebuiltError("the ONNX file is not here, and the samples have no reference outputs for it", "restore it")
    return Prepared(Stacks(sample_set.folder, manifest.inputs), reference, manifest.order, manifest.synthetic)


def compare(request: Compare) -> dict[str, SliceFigures]:
    """The figures of outputs that were computed elsewhere."""
    source, prepared, actual = request
    assert prepared.reference
    graph = onnx.read(source)
    figures = Figures(output_slices(graph) if "output_slices" in graph.properties else {})
    for index in prepared.order:
        ours, theirs = rows.read(*actual, index), rows.read(*prepared.reference, index)
        figures.add({name: ours[name] for name in graph.outputs}, theirs)
    return figures.columns
