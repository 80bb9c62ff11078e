"""The right answers for a sample set, from onnxruntime."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError, missing_extra
from prebuilt.inputs import onnx
from prebuilt.qualify import rows, samples
from prebuilt.qualify.figures import Figures
from prebuilt.worker import loading, progress
from prebuilt.worker.metadata import output_slices


def session_for(source: str) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise missing_extra("a set without this model's reference outputs", "onnxruntime", "qualify") from None
    options = onnxruntime.SessionOptions()
    # Its optimised INT8 kernels are further from the truth than quantisation is.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def outputs_of(source: str, sample_set: samples.SampleSet) -> Iterator[rows.Arrays]:
    session, graph = session_for(source), onnx.read(source)
    for index, row in enumerate(sample_set):
        progress.detail(f"{index + 1} of {sample_set.count}")
        results = session.run(
            list(graph.outputs), {name: row[name].astype(v.dtype) for name, v in graph.inputs.items()}
        )
        outputs = dict(zip(graph.outputs, results, strict=True))
        samples.check_values(outputs, {}, f"the reference for sample {index}")
        yield outputs


def compute(source: str, folder: str, destination: str) -> Json:
    return _write_outputs(source, samples.SampleSet(folder), destination)


def _write_outputs(source: str, sample_set: samples.SampleSet, destination: str) -> Json:
    progress.phase("running onnxruntime")
    return rows.write(Path(destination), "reference", sample_set.count, outputs_of(source, sample_set))


def prepare(
    samples_path: str | None,
    interface: dict[str, Any],
    source: str | None,
    metadata: str | None,
    model_digest: str | None,
    scratch: str,
    input_name: str | None = None,
) -> Json:
    """A verified set and, given a `model_digest`, its reference outputs: saved ones if they are that model's."""
    progress.phase("reading the samples")
    if source and metadata and "output_slices" in (graph := onnx.read(source)).properties:
        listed = loading.read_metadata(metadata)["output_slices"]
        for name, cut in output_slices(graph).items():
            if listed.get(name) != cut:
                raise PrebuiltError(f"the model's slice {name} is {cut}, and its metadata has {listed.get(name)}")
    takes = {name: onnx.Value(dtype, tuple(shape)) for name, (dtype, shape) in interface.items()}
    sample_set = samples.prepare(samples_path, takes, Path(scratch), input_name)
    folder, saved = str(sample_set.folder), sample_set.manifest.get("reference", {})
    if not model_digest:
        reference = None
    elif saved.get("model") == model_digest:
        reference = {"folder": folder, "outputs": saved["outputs"]}
    elif source:
        reference = {"folder": scratch, "outputs": _write_outputs(source, sample_set, scratch)}
    else:
        raise PrebuiltError("the ONNX file is not here, and the samples have no reference outputs for it; restore it")
    manifest = {part: sample_set.manifest[part] for part in ("count", "synthetic", "inputs", "order")}
    return {"folder": folder, "reference": reference, **manifest}


def compare(source: str, prepared: Json, actual: Json) -> Json:
    """The figures of outputs that were computed elsewhere."""
    graph = onnx.read(source)
    figures = Figures(output_slices(graph) if "output_slices" in graph.properties else {})
    for index in prepared["order"]:
        ours, theirs = (rows.read(each["folder"], each["outputs"], index) for each in (actual, prepared["reference"]))
        figures.add({name: ours[name] for name in graph.outputs}, theirs)
    return figures.columns
