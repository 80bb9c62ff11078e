"""The steps of a PrebuiltQuantize."""

from prebuilt.jobs.job import Job
from prebuilt.jobs.tasks.samples import COMPUTE, Compute
from prebuilt.kinds.quantize import QuantizeSpec
from prebuilt.loading import toolchain
from prebuilt.records.built import Built, Precision
from prebuilt.workstation.hub.comparison import Original
from prebuilt.workstation.hub.tasks import QUANTIZE, Quantize


def run(spec: QuantizeSpec, job: Job) -> Built:
    sampling, output = spec.sampling, job.stage.out / spec.model
    original = Original(job, sampling.shapes, sampling.input_name)
    calibration = judged_on = original.samples(sampling.calibration, with_reference=not sampling.samples)
    if sampling.samples:
        judged_on = original.samples(sampling.samples, with_reference=True)
    else:
        job.console.say(f"{job.name}: judged on its calibration samples, which flatters it; name others with samples")
    job.helper.task("quantising", QUANTIZE, Quantize(original.source, calibration, output))
    request = Compute(output, judged_on.inputs.folder, original.scratch())
    actual = job.helper.task("running the INT8 model", COMPUTE, request)
    return Built(
        checks=("agreement",),
        agreement=original.require_agreement(judged_on, actual, Precision.INT8, sampling.thresholds),
        others={"onnxruntime": toolchain.version_of("onnxruntime")},
    )
