"""One recipe, compiled and checked: the inputs' folder in, a folder of outputs and the build's facts out."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from prebuilt.core import durable, files, flags, machine, pickles, recipe
from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError
from prebuilt.core.stage import Stage
from prebuilt.inputs import scan
from prebuilt.inputs.declaration import Declaration
from prebuilt.jobs import audit, command, model
from prebuilt.jobs.child import Child, ChildFailed
from prebuilt.jobs.console import Console
from prebuilt.jobs.environment import Environment


class Job:
    def __init__(
        self,
        declaration: Declaration,
        made_from: recipe.Recipe,
        package: str | None,
        stage: Stage,
        console: Console,
        host: Mapping[str, str],
    ) -> None:
        self.declaration, self.recipe, self.package = declaration, made_from, package
        self.stage, self.console, self.name = stage, console, declaration.label
        self.host = host

    @functools.cached_property
    def environment(self) -> Environment:
        tinygrad_files = self.recipe.get("tinygrad", {}).get("files")
        import_path = scan.import_path(self.declaration, self.package)
        environment = Environment(self.declaration.flags, self.package, tinygrad_files, import_path, self.host)
        if "work_groups" in self.recipe:
            environment.settings["work_groups"] = self.declaration.path(self.recipe["work_groups"])
        return environment

    @functools.cached_property
    def child(self) -> Child:
        return Child(self.name, self.environment, self._working_folder(), self.stage.path, self.console)

    @functools.cached_property
    def helper(self) -> Child:
        """For tasks that need no tinygrad, and so no device."""
        return Child(self.name, Environment({}, host=self.host), self.declaration.root, self.stage.path, self.console)

    def _working_folder(self) -> str:
        """A baseline from an archive has no tree."""
        return self.declaration.root if os.path.isdir(self.declaration.root) else str(self.stage.path)

    def absent_gpu(self) -> str:
        gpu = flags.needed_gpu(self.declaration.flags) if self.package else ""
        return gpu if gpu and not machine.has_gpu(gpu) else ""

    def measure(self, folder: str, prepared: Json, repeats: int, is_baseline: bool) -> Json:
        """Run the model whose outputs are in `folder` over prepared samples."""
        self.environment.require_clang()
        pickle, metadata = (os.path.join(folder, output) for output in self.declaration.outputs)
        request: Json = {"prepared": prepared, "repeats": repeats, "is_baseline": is_baseline}
        what = "running the baseline" if is_baseline else "running the pickle"
        with self._gpu():
            measured: Json = self.child.task(what, "measuring.measure", pickle=pickle, metadata=metadata, **request)
        return measured | {"ran_on": "cpu twins" if self.environment.stand_in else "target"}

    def run(self) -> Json:
        """Fills the stage's `out`, and returns the record's `built`."""
        audit.notice_unread_flags(self)
        with self._gpu():
            try:
                facts = model.run(self) if recipe.is_model(self.recipe) else command.run(self)
            except ChildFailed as failure:
                if rejected := self.child.rejected_flags():
                    raise PrebuiltError(
                        f"this tinygrad rejects the flag {rejected}; change it in the SConscript\n{failure}"
                    ) from None
                raise
        audit.check_imports(self)
        return recipe.without_defaults(self.environment.facts | self._where_it_ran() | facts)

    @contextlib.contextmanager
    def _gpu(self) -> Iterator[None]:
        """Jobs that need one GPU take turns, whichever scons started them."""
        device = self.environment.target.partition(":")[0]
        if device in ("", "CPU") or self.environment.stand_in:
            yield
            return

        def pause() -> None:
            self.console.phase(self.name, f"waiting for the {device} GPU")
            self.console.pause()

        lock = Path(self.environment.cache, "locks", device)
        lock.mkdir(parents=True, exist_ok=True)
        with durable.locked(lock, pause):
            yield

    def _where_it_ran(self) -> Json:
        target = self.environment.target
        if self.package and not target:  # the flags left the choice to tinygrad
            target = pickles.target_of(files.parts(self.stage.out / self.declaration.outputs[0]))
        return {
            "target": target,
            "cpu": target == "CPU" and machine.cpu(),
            "ran_on": target and ("cpu twins" if self.environment.stand_in else "target"),
        }

    def model_copy(self) -> Path:
        """The ONNX, joined, with its external data: the host's metadata script writes beside it."""
        folder, source = self.stage.path / "in", self.declaration.onnx
        copy = folder / f"{Path(source).stem}.onnx"
        if not copy.exists():
            for name in recipe.inputs(self.recipe, "external"):
                beside = os.path.relpath(name, os.path.dirname(source))
                files.join(files.parts(self.declaration.path(name)), folder / beside)
            files.join(files.parts(self.declaration.path(source)), copy)
        return copy

    def _failure(self, what: str, cause: str) -> PrebuiltError:
        has_log = "child" in vars(self)
        return self.child.failure(what, cause) if has_log else PrebuiltError(f"{what} failed: {cause}")

    def require_output(self, path: Path, writer: str) -> Path:
        """An output exists, is not empty, and if it is a pickle is a whole one. Chunks are joined."""
        if not files.exists(path) or not files.size(path):
            hint = " (it must write to $TARGET, or be declared in_place=True)" * ("command" in self.recipe)
            raise self._failure(writer, f"it wrote nothing to {path.name}{hint}")
        if (parts := files.parts(path)) != [str(path)]:
            files.join(parts, path)
        if path.suffix == ".pkl":
            try:
                with path.open("rb") as file:
                    pickles.survey(file)
            except pickles.BrokenPickle as error:
                raise self._failure(writer, f"{path.name} is not a whole pickle: {error}") from None
        return path
