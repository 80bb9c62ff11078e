"""Brings one declaration up to date: reuse, mend, fetch or compile; then install."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from prebuilt.core import cache, check_file, digests, files, machine, recipe, stage
from prebuilt.core.check_file import Record
from prebuilt.core.digests import Digests
from prebuilt.core.errors import PrebuiltError, explain
from prebuilt.inputs import tinygrad_tree
from prebuilt.inputs.assess import Assessment, assess, signature
from prebuilt.inputs.declaration import Declaration
from prebuilt.inputs.scan import scan
from prebuilt.inputs.snapshot import Snapshot
from prebuilt.jobs import obstacles, store
from prebuilt.jobs.console import Console
from prebuilt.jobs.obstacles import UNTOUCHED

if TYPE_CHECKING:
    from prebuilt.jobs.job import Job


class Options(NamedTuple):
    mode: str = "auto"
    replace: bool = False
    strict: bool = False  # a laptop's excuses are failures
    host: Mapping[str, str] = {}  # SCons's ENV


class _Excused(PrebuiltError):
    """Not built, for a reason that should not stop a laptop from building the rest of the tree."""


class Build:
    def __init__(self, declaration: Declaration, options: Options, known: Digests, console: Console) -> None:
        self.declaration, self.options, self.known, self.console = declaration, options, known, console
        self.name = declaration.label

    def run(self) -> None:
        try:
            self._run()
        except _Excused as excuse:
            if self.options.strict or self.options.mode == "frozen" or machine.is_device():
                raise
            self.console.warn(f"warning: {excuse}")
        finally:
            self.console.finished(self.name)

    def _run(self) -> None:
        if Snapshot(self.known).has_stage(self.declaration.folder):
            stage.sweep(self.declaration.folder)
        another_build = os.path.exists(stage.Stage(self.declaration.folder, self.declaration.name).path)
        if not (another_build and os.access(self.declaration.folder, os.W_OK)) and self._reuses(self._assess()):
            return
        with stage.held(self.declaration.folder, self.declaration.name, self._wait) as staged:
            if not self._reuses(found := self._assess()):  # the build that we waited for may have made it
                self._make(found, staged)
        cache.evict(cache.writable_folder(), cache.limit())

    def _wait(self) -> None:
        self.console.phase(self.name, "waiting for another build of it")
        self.console.pause()

    def _assess(self) -> Assessment:
        return assess(self.declaration, Snapshot(self.known), runs_here=True)

    def _reuses(self, found: Assessment) -> bool:
        """True if nothing is to be done. Raises if what is to be done is not allowed."""
        judged, forced = found.verdict, self.options.mode == "force"
        advice = "" if self.options.replace and not judged.ok else obstacles.other_device(found)
        if advice:
            raise _Excused(advice)
        if judged.ok and not forced:
            absent = f", without {', '.join(judged.unchecked)}" if judged.unchecked else ""
            self.console.say("; ".join([f"{self.name} is {judged.state}{absent}: reused", *judged.notes]))
            return True
        if self.options.mode == "frozen":
            raise self._cannot(found, "--prebuilt=frozen changes nothing; run scons without it, and commit")
        if obstacle := obstacles.in_lfs(found, inputs=False):
            raise self._cannot(found, obstacle)
        if (forced or not judged.has_good_bytes) and (obstacle := obstacles.unknown_inputs(found)):
            raise self._cannot(found, obstacle)
        return False

    def _why(self, found: Assessment) -> str:
        forced = self.options.mode == "force" and found.verdict.ok
        return f"{self.name} is {'to be compiled again (--prebuilt=force)' if forced else found.verdict.summary()}"

    def _cannot(self, found: Assessment, obstacle: str) -> PrebuiltError:
        why = self._why(found)
        return PrebuiltError(f"{why}\n{UNTOUCHED}" if obstacle in why else f"{why}\n{obstacle}\n{UNTOUCHED}")

    def _make(self, found: Assessment, staged: stage.Stage) -> None:
        started, forced = time.monotonic(), self.options.mode == "force"
        stamps = self._stamps(found)
        if found.verdict.has_good_bytes and not forced:
            record, done = self._restage(found, staged), "mended"
        elif not forced and (fetched := self._fetch(found, staged)):
            record, done = (
                fetched._replace(ours=fetched.ours | {"layout": self.declaration.layout()}),
                "taken from the store",
            )
        else:
            record, done = self._compile(found, staged), "compiled"
            self._require_same_inputs(found, stamps)
            self._keep(record, staged)  # before it is qualified: new thresholds then need no compile
        if (qualified := self._qualified(found, record, staged)) != record:
            record, done = qualified, "qualified" if done == "mended" else done
            self._keep(record, staged)
        if record.ours and not record.signature and not found.facts.pointers:
            record = record._replace(signature=signature(self.declaration, self.known))
        self._require_same_inputs(found, stamps)
        self._install(record, staged)
        self.console.say(f"{self.name} {done} and recorded in {time.monotonic() - started:.1f} s")

    def _restage(self, found: Assessment, staged: stage.Stage) -> Record:
        assert found.record
        self.console.say(self._why(found))
        for name, output in found.facts.outputs.items():
            files.join(list(output.parts), staged.out / name)
        for name in found.record.pinned_files.keys() - found.record.outputs.keys():
            with contextlib.suppress(FileNotFoundError):
                files.join([os.path.join(self.declaration.folder, name)], staged.out / name)
        return found.record

    def _keep(self, record: Record, staged: stage.Stage) -> None:
        with contextlib.suppress(OSError):  # a full cache must not cost the build
            store.push(store.local(), record, staged.out, staged.path)

    def _qualified(self, found: Assessment, record: Record, staged: stage.Stage) -> Record:
        """The record with only receipts that hold, and with the one that is asked for."""
        from prebuilt.core import receipts
        from prebuilt.inputs.evidence import gather

        is_committed = record is found.record
        demand = self.declaration.qualification or (is_committed and record.ours.get("qualification"))
        faults = gather(self.declaration, record, str(staged.out), Digests()).faults
        for kind in faults if record.ours else ():
            record = receipts.without(record, kind)
        if receipts.AGREEMENT not in faults:
            return record
        if not demand:  # a store's build, qualified on someone else's samples
            return record._replace(ours={part: value for part, value in record.ours.items() if part != "qualification"})
        from prebuilt.jobs.qualification import qualify_staged

        with self._job(found, record.recipe, staged) as job:
            return qualify_staged(job, record, demand)

    def _fetch(self, found: Assessment, staged: stage.Stage) -> Record | None:
        try:
            record = store.fetch(store.local(), self.declaration.name, found.facts.recipe, staged.out, staged.path)
        except store.Miss as miss:
            self.console.say(f"{self.name}: the build in the local store is of no use: {miss}")
            for partial in staged.out.iterdir():
                partial.unlink()
            return None
        if record:
            self.console.say(self._why(found))
        return record

    def _compile(self, found: Assessment, staged: stage.Stage) -> Record:
        if not obstacles.absent_gpu(found) and (obstacle := obstacles.in_lfs(found, inputs=True)):
            raise self._cannot(found, obstacle)
        with self._job(found, found.facts.recipe, staged) as job:
            self.console.say(self._why(found))
            built = job.run()
        outputs = {name: digests.of_bytes([staged.out / name]) for name in self.declaration.outputs}
        return check_file.new_record(
            self.declaration.name, found.facts.recipe, outputs, built, self.declaration.layout()
        )

    @contextlib.contextmanager
    def _job(self, found: Assessment, made_from: recipe.Recipe, staged: stage.Stage) -> Iterator[Job]:
        from prebuilt.jobs.job import Job

        if advice := obstacles.absent_gpu(found):
            raise _Excused(f"{self._why(found)}\n{advice}")
        try:
            yield Job(self.declaration, made_from, found.package, staged, self.console, self.options.host)
        except (PrebuiltError, OSError) as error:
            raise PrebuiltError(f"{self.name}: {explain(error)}\n{UNTOUCHED}") from None

    def _stamps(self, found: Assessment) -> dict[str, object]:
        """These show an edit that was undone before the compile ended. Not ctime: a hard link changes that."""
        paths = {name: self.declaration.path(name) for name in recipe.inputs(found.facts.recipe)}
        if found.package:
            paths |= tinygrad_tree.list_files(found.package, self.declaration.settings["tinygrad"].get("scope"))
        stamps: dict[str, object] = {}
        for name, path in paths.items():
            with contextlib.suppress(OSError, PrebuiltError):
                stamps[name] = [digests.stamp(part)[:-1] for part in files.parts(path)]
        return stamps

    def _require_same_inputs(self, found: Assessment, stamps: dict[str, object]) -> None:
        recorded = found.record.recipe if found.record else {}
        changes = recipe.differences(found.facts.recipe, scan(self.declaration, recorded, Snapshot(self.known)).recipe)
        now = self._stamps(found)
        changes = changes or [f"{name} was written to" for name in stamps if stamps[name] != now.get(name)]
        if changes:
            raise PrebuiltError(f"{self.name}: {changes[0]} during the compile; run scons again\n{UNTOUCHED}")

    def _install(self, record: Record, staged: stage.Stage) -> None:
        for path in list(staged.out.iterdir()):
            if path.name not in record.pinned_files:
                path.rename(staged.path / f"extra-{path.name}")  # a script's by-product
        for name, digest in record.outputs.items():
            if digests.of_bytes([staged.out / name]) != digest:
                raise PrebuiltError(f"{self.name}: {name} changed while it was copied; run scons again")
            if self.declaration.chunk:
                files.split(staged.out / name)
        staged.install(record, self.console.say)
