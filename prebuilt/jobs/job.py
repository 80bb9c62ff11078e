"""One recipe, compiled and checked: the inputs' folder in, a folder of outputs and the build's facts out."""

import contextlib
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from prebuilt.core import durable, files, flags, machine, pickles, protocol, recipe
from prebuilt.core.digests import Digests
from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError
from prebuilt.core.stage import Stage
from prebuilt.inputs import onnx, scan, tinygrad_tree
from prebuilt.inputs.declaration import Declaration, is_inside
from prebuilt.inputs.snapshot import Snapshot
from prebuilt.jobs.child import Child, ChildFailed
from prebuilt.jobs.console import Console
from prebuilt.jobs.environment import Environment

_QUOTED = rb"""["']%s["']"""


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
        tinygrad_files = made_from.get("tinygrad", {}).get("files")
        import_path = scan.import_path(declaration, package)
        self.environment = Environment(declaration.flags, package, tinygrad_files, import_path, host)
        if "work_groups" in made_from:
            self.environment.settings["work_groups"] = declaration.path(made_from["work_groups"])
        self.child = Child(self.name, self.environment, declaration.root, stage.path, console)

    def run(self) -> Json:
        """Fills the stage's `out`, and returns the record's `built`."""
        self._notice_unread_flags()
        with self.gpu():
            try:
                facts = self._compile_model() if recipe.is_model(self.recipe) else self._run_command()
            except ChildFailed as failure:
                if rejected := self.child.rejected_flags():
                    raise PrebuiltError(
                        f"this tinygrad rejects the flag {rejected}; change it in the SConscript\n{failure}"
                    ) from None
                raise
        self._check_imports()
        return recipe.without_defaults(self.environment.facts | self._where_it_ran() | facts)

    @contextlib.contextmanager
    def gpu(self) -> Iterator[None]:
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
        copy = folder / f"{self.declaration.name}.onnx"
        if not copy.exists():
            for name in recipe.inputs(self.recipe, "external"):
                beside = os.path.relpath(name, os.path.dirname(source))
                files.join(files.parts(self.declaration.path(name)), folder / beside)
            files.join(files.parts(self.declaration.path(source)), copy)
        return copy

    def _compile_model(self) -> Json:
        source = self.model_copy()
        graph = onnx.read(source, self.declaration.onnx)
        self._check_interface(graph)
        pickle, metadata = (self.stage.out / name for name in self.declaration.outputs)
        shapes, what = self.recipe.get("input_shapes", {}), f"compiling {self.declaration.onnx}"
        is_builtin = {part: not isinstance(self.recipe[part], str) for part in ("compiler", "metadata")}
        request: Json = {
            "source": source,
            "output": pickle,
            "expected": self.stage.path / "expected.npz" if is_builtin["compiler"] else None,
            "input_shapes": shapes,
            "all_outputs": "all_outputs" in self.recipe,
        }
        self.environment.require_clang()
        if not is_builtin["metadata"]:
            self._run_script("metadata", source)
            self._require(source.with_name(metadata.name), self.recipe["metadata"]).replace(metadata)
        elif not is_builtin["compiler"]:
            self.child.task(what, "metadata.extract", source=source, output=metadata, input_shapes=shapes)

        with self.child.started("the replay check", "replay.replay", metadata=metadata, **request) as replay:
            if is_builtin["compiler"]:
                extract = metadata if is_builtin["metadata"] else None
                counts = self.child.task(what, "compiler.compile_model", metadata=extract, **request)
                self.console.say(
                    f"{self.name}: {counts['kernels']} kernels; {counts['lowered']} lowered, the rest cached"
                )
            else:
                self._run_script("compiler", source, pickle)
                self._require(pickle, self.recipe["compiler"])
            replay()
        if self.environment.target == "QCOM" and pickles.target_of([str(pickle)]) == flags.IR3:
            raise PrebuiltError(
                "tinygrad fell back to Mesa's compiler, whose pickles DEV=QCOM cannot run; "
                "repair Qualcomm's compiler library, or choose profile='qcom-ir3'"
            )
        return {"checks": ["replay"], "input_types": {name: value.dtype for name, value in graph.inputs.items()}}

    def _check_interface(self, graph: onnx.Model) -> None:
        onnx.as_called(graph.inputs, self.recipe.get("input_shapes", {}), self.declaration.onnx)
        if len(graph.outputs) > 1 and "all_outputs" not in self.recipe:
            self.console.say(
                f"{self.name} has {len(graph.outputs)} outputs, and openpilot's contract returns the first, "
                f"{next(iter(graph.outputs))}; outputs='all' returns all by name"
            )

    def _run_script(self, part: str, *arguments: Path) -> None:
        script = self.recipe[part]
        self.console.phase(self.name, f"running {os.path.basename(script)}")
        self.child.run(script, [sys.executable, self.declaration.path(script), *arguments])

    def _run_command(self) -> Json:
        self.console.phase(self.name, "running its command")
        in_place = "in_place" in self.recipe
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.stage.guarding(self.declaration.outputs, in_place))
            places = {
                protocol.STAGE: self.stage.folder if in_place else self.stage.out,
                protocol.ROOT: self.declaration.root,
                protocol.HOME: os.path.expanduser("~"),
            }
            command = self.recipe["command"]
            for marker, folder in places.items():
                if marker in command:
                    path = stack.enter_context(_plain_path(str(folder)))
                    command = command.replace(marker, path)
            self.child.run("its command", ["/bin/sh", "-c", command])
        for name in self.declaration.outputs:
            self._require(self.stage.out / name, "its command")
        return {"checks": ["outputs whole"]}

    def _require(self, path: Path, writer: str) -> Path:
        """An output exists, is not empty, and if it is a pickle is a whole one. Chunks are joined."""
        if not files.exists(path) or not files.size(path):
            hint = " (it must write to $TARGET, or be declared in_place=True)" * ("command" in self.recipe)
            raise self.child.failure(writer, f"it wrote nothing to {path.name}{hint}")
        if (parts := files.parts(path)) != [str(path)]:
            files.join(parts, path)
        if path.suffix == ".pkl":
            try:
                with path.open("rb") as file:
                    pickles.survey(file)
            except pickles.BrokenPickle as error:
                raise self.child.failure(writer, f"{path.name} is not a whole pickle: {error}") from None
        return path

    def _check_imports(self) -> None:
        """A script can import what no scanner could foresee. Its edits would then go unnoticed."""
        imported = {os.path.relpath(path, self.declaration.root) for path in self.child.imported_files()}
        unseen = {n for n in imported if is_inside(n) and protocol.STAGE_PREFIX not in n} - recipe.inputs(
            self.recipe
        ).keys()
        snapshot = Snapshot(Digests())
        for script in recipe.inputs(self.recipe, "script") if unseen else ():
            unseen -= set(scan.imported_by(self.declaration, script, self.package, snapshot, cut=False))
        ignored = tuple(
            f"/{name.replace('.', '/')}{end}" for name in self.recipe.get("ignore_imports", ()) for end in ("/", ".py")
        )
        if unseen := {name for name in unseen if not any(part in f"/{name}" for part in ignored)}:
            raise PrebuiltError(
                f"the compile imported {', '.join(sorted(unseen))}, which the scan did not find; list it as a "
                "source, put its folder in ENV['PYTHONPATH'], or name it in ignore_imports"
            )

    def _notice_unread_flags(self) -> None:
        if not self.package:
            return
        unread = {name: value for name, value in self.declaration.flags.items() if name not in ("DEV", "CC")}
        scripts = map(self.declaration.path, recipe.inputs(self.recipe, "script", "import"))
        for path in (*scripts, *tinygrad_tree.list_files(self.package, None).values()):
            if unread and "autogen" not in path:
                text = Path(path).read_bytes()
                unread = {name: value for name, value in unread.items() if not re.search(_QUOTED % name.encode(), text)}
        if unread:
            self.console.say(f"{self.name}: this tinygrad does not read {flags.spell(unread)}; was it renamed?")


@contextlib.contextmanager
def _plain_path(folder: str) -> Iterator[str]:
    """A name for the folder that means the same in any quoting, or none."""
    if shlex.quote(folder) == folder:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="prebuilt-", dir="/tmp") as temporary:
        os.symlink(folder, link := os.path.join(temporary, "link"))
        yield link
