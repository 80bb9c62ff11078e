"""A static INT8 QDQ model, made here by onnxruntime and gated against the float one."""

from prebuilt.aihub.gate import Gate
from prebuilt.core.documents import Json
from prebuilt.jobs import toolchain
from prebuilt.jobs.job import Job


class QuantizeJob(Job):
    def run(self) -> Json:
        settings, output = self.recipe["quantize"], self.stage.out / self.declaration.outputs[0]
        gate = Gate(self, settings)
        calibration = gate.samples(settings["calibration"], with_reference="samples" not in settings)
        if "samples" not in settings:
            self.console.say(
                f"{self.name}: judged on its calibration samples, which flatters it; name others with samples"
            )
        prepared = gate.samples(settings["samples"], with_reference=True) if "samples" in settings else calibration
        self.helper.task(
            "quantising", "quantizing.quantize", source=gate.source, calibration=calibration, output=output
        )
        folder = gate.scratch()
        outputs = self.helper.task(
            "running the INT8 model", "reference.compute", source=output, folder=prepared["folder"], destination=folder
        )
        summary, table = gate.judge(prepared, {"folder": folder, "outputs": outputs}, "int8")
        self.console.say(table)
        return {"checks": ["agreement"], "agreement": summary, "onnxruntime": toolchain.version_of("onnxruntime")}
