"""The far side of a remote job: the same Job as here, on the files that the agent laid out."""

import os
import platform
from typing import Any

from prebuilt.core import cache, digests, flags, machine, recipe, stage
from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError, explain
from prebuilt.inputs.declaration import Declaration
from prebuilt.inputs.scan import scan
from prebuilt.inputs.snapshot import Snapshot
from prebuilt.jobs import toolchain
from prebuilt.jobs.console import Console
from prebuilt.jobs.job import Job


class _LinkConsole(Console):
    def __init__(self, link: Any) -> None:
        super().__init__(quiet=True)
        self.link, self._last = link, ""

    def say(self, text: str) -> None:
        self.link.send({"say": text})

    def phase(self, name: str, text: str) -> None:
        if text != self._last:
            self._last = text
            self.link.send({"phase": text})

    def log(self, line: bytes) -> None:
        self.link.send({"log": line.decode(errors="replace")})

    def interrupted(self) -> bool:
        return bool(self.link.is_lost())


def run(request: Json, work: str, link: Any) -> None:
    try:
        result = _describe() if request["action"] == "describe" else _run_job(request, work, link)
    except (PrebuiltError, OSError) as error:
        link.send({"error": explain(error)})
    else:
        link.send({"result": result})
    finally:
        cache.evict(cache.folder(), cache.limit(), spare_recent=len(os.listdir(os.path.dirname(work))) > 1)


def _describe() -> Json:
    clang = toolchain.find_clang(os.environ.get("PATH", os.defpath), cache.writable_folder())
    return {
        "python": platform.python_version(),
        "numpy": toolchain.version_of("numpy"),
        "clang": clang and clang.version,
        "gpus": [gpu for gpu in ("QCOM", "CUDA", "AMD", "METAL") if machine.has_gpu(gpu)],
    }


def _run_job(request: Json, work: str, link: Any) -> Json:
    def here(name: str) -> str:
        return os.path.normpath(os.path.join(work, name))

    sent, made_from, console = request["declaration"], request["recipe"], _LinkConsole(link)
    places = {part: here(sent[part]) for part in ("root", "folder", "tinygrad")}
    declaration = Declaration(**sent | places | {"import_path": tuple(sent["import_path"])})
    package = os.path.join(places["tinygrad"], "tinygrad")
    if flags.target(declaration.flags) == "CPU" and not machine.cpu_within(request["cpu"]):
        return {"declined": "its CPU's code would not run on this one"}
    if not toolchain.version_of("numpy"):
        raise PrebuiltError("its Python has no numpy; install it, or name another with ?python=PATH")
    with stage.held(declaration.folder, declaration.name, console.pause) as staged:
        job = Job(declaration, made_from, package, staged, console, {})
        if gpu := job.absent_gpu():
            raise PrebuiltError(f"it has no {gpu} GPU; name a machine that has one")
        if request["action"] == "measure":
            prepared = request["prepared"] | {"folder": here("samples")}
            prepared["reference"] |= {"folder": here("reference")}
            return job.measure(here("outputs"), prepared, request["repeats"], request["is_baseline"])
        if changes := recipe.differences(made_from, scan(declaration, {}, Snapshot(digests.Digests())).recipe):
            raise PrebuiltError(f"what arrived is not what was hashed: {changes[0]}; run scons again")
        built = job.run()
        for name in declaration.outputs:
            link.send({"file": name, "sha256": digests.of_bytes([staged.out / name])}, str(staged.out / name))
        return {"built": built}
