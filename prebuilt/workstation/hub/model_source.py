"""A model from a training run: a model.tar.gz, here or on S3, or a SageMaker job's artifact."""

import os
from pathlib import Path

from prebuilt.errors import PrebuiltError, UsageError
from prebuilt.inputs import onnx
from prebuilt.jobs.child import Child
from prebuilt.release import archive
from prebuilt.storage import files, replaced
from prebuilt.workstation.hub.tasks import DOWNLOAD, Download


def fetch(source: str | None, job: str | None, inside: str | None, folder: Path, child: Child) -> Path:
    """The ONNX file on this machine. One from elsewhere is put in `folder`, since a record needs its inputs."""
    if job or str(source).startswith("s3://"):
        path = child.task("fetching the model", DOWNLOAD, Download(source, job, child.scratch))
    else:
        path = Path(str(source))
        if not files.exists(path):
            raise UsageError(f"{source} does not exist", "name an ONNX file, a model.tar.gz or an s3:// address")
        if not archive.is_archive(path):
            return path.absolute()
    if archive.is_archive(path):
        unpacked = child.scratch / "unpacked"
        path = unpacked / _choose(archive.extract(path, unpacked), inside, path.name)
    for name in (*onnx.read(path).external, path.name):
        replaced.put_copy(path.parent / name, folder / name, child.console.say)
    return folder / path.name


def _choose(members: list[str], inside: str | None, place: str) -> str:
    models = [name for name in members if name.endswith(".onnx") and not os.path.basename(name).startswith(".")]
    chosen = [name for name in models if inside is None or name == os.path.normpath(inside)]
    if len(chosen) != 1:
        raise PrebuiltError(f"{place} holds {', '.join(models) or 'no ONNX file'}", "choose one with --onnx-path")
    return chosen[0]
