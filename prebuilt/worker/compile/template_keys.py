"""When the built-in compiler may keep a template, and what must be equal for it to use one."""

import os

from prebuilt import internals, worker
from prebuilt.inputs import onnx
from prebuilt.inputs.onnx_schema import ModelField
from prebuilt.internals import devices
from prebuilt.jobs.tasks.compiling import StagedModel
from prebuilt.records import flags
from prebuilt.storage import digests
from prebuilt.worker.compile.model import Parts
from prebuilt.worker.inject import kernel_cache
from prebuilt.worker.settings import SETTINGS


def _rests_on_timings() -> bool:
    """Whether the capture depends on timing kernels, as it does on a real GPU or with a beam search."""
    is_ours = devices.chosen() == flags.IR3 if SETTINGS.stand_in else devices.chosen().startswith("CPU")
    return not is_ours or any(os.environ.get(name, "0") != "0" for name in ("BEAM", "JITBEAM"))


def key_of(model: StagedModel, parts: Parts) -> str | None:
    """The template's key, or None if there can be none.

    It leaves out the file's properties, which differ for each checkpoint.
    """
    if _rests_on_timings():
        return None
    with onnx.opened(parts.skeleton) as root:
        skeleton = root.without(ModelField.METADATA_PROPS)
    external = [parts.skeleton.parent / name for name in onnx.read(parts.skeleton).external]
    ours = "".join(digests.of_sources(package.__path__[0]) for package in (internals, worker))
    files = digests.of_bytes([*external, *filter(None, [SETTINGS.work_groups])])
    layout = {name: (weight.dtype, weight.shape) for name, weight in parts.weights.items()}
    called = model.interface, model.outputs, model.all_outputs
    return kernel_cache.key_for("template", skeleton, ours, files, repr((layout, called)))
