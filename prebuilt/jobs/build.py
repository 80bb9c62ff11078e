"""Brings one declaration up to date: reuse, mend, fetch or compile; then qualify and install."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from prebuilt.core import cache, check_file, digests, files, machine, recipe, stage, verdict
from prebuilt.core.check_file import Record
from prebuilt.core.digests import Digests
from prebuilt.core.errors import PrebuiltError, explain
from prebuilt.inputs.assess import Assessment, assess, signature
from prebuilt.inputs.declaration import Declaration
from prebuilt.inputs.snapshot import Snapshot
from prebuilt.jobs import obstacles, store
from prebuilt.jobs.console import Console
from prebuilt.jobs.obstacles import UNTOUCHED
from prebuilt.jobs.watch import Watch

if TYPE_CHECKING:
    from prebuilt.jobs.job import Job


class Options(NamedTuple):
    make_job: Callable[..., Job]  # takes the arguments of Job
    mode: str = "auto"
    replace: bool = False
    strict: bool = False  # a laptop's excuses are failures
    host: Mapping[str, str] = {}  # SCons's ENV
    shared: store.Shelf | None = None
    push: bool = False


class _Excused(PrebuiltError):
    """Not built, for a reason that should not stop a laptop from building the rest of the tree."""


class Build:
    def __init__(self, declaration: Declaration, options: Options, known: Digests, console: Console) -> None:
        self.declaration, self.options, self.known, self.console = declaration, options, known, console
        self.name, self.forced = declaration.label, options.mode == "force"

    def run(self) -> None:
        try:
            is_new = self._update()
            if self.options.push and self.options.shared:
                self._push(self.options.shared, is_new)
        except _Excused as excuse:
            if self.options.strict or self.options.mode == "frozen" or machine.is_device():
                raise
            self.console.warn(f"warning: {excuse}")
        finally:
            self.console.finished(self.name)

    def _update(self) -> bool:
        """Whether anything was installed."""
        folder = self.declaration.folder
        if Snapshot(self.known).has_stage(folder):
            stage.sweep(folder)
        is_being_built = stage.Stage(folder, self.declaration.name).path.exists() and os.access(folder, os.W_OK)
        if not is_being_built and self._reuses(self._assess()):
            return False
        with self._stage() as staged:
            if self._reuses(found := self._assess()):  # the build that we waited for may have made it
                return False
            self._make(found, staged)
        with contextlib.suppress(OSError):
            cache.evict(cache.writable_folder(), cache.limit())
        return True

    def _stage(self) -> contextlib.AbstractContextManager[stage.Stage]:
        def wait() -> None:
            self.console.phase(self.name, "waiting for another build of it")
            self.console.pause()

        return stage.held(self.declaration.folder, self.declaration.name, wait)

    def _assess(self) -> Assessment:
        return assess(self.declaration, Snapshot(self.known), runs_here=True)

    def _reuses(self, found: Assessment) -> bool:
        """True if nothing is to be done. Raises if what is to be done is not allowed."""
        judged = found.verdict
        if advice := "" if self.options.replace and not judged.ok else obstacles.other_device(found):
            raise _Excused(advice)
        if judged.ok and not self.forced:
            absent = f", without {', '.join(judged.unchecked)}" if judged.unchecked else ""
            self.console.say("; ".join([f"{self.name} is {judged.state}{absent}: reused", *judged.notes]))
            return True
        if self.options.mode == "frozen":
            raise self._cannot(found, "--prebuilt=frozen changes nothing; run scons without it, and commit")
        if obstacle := obstacles.in_lfs(found, inputs=False):
            raise self._cannot(found, obstacle)
        if (self.forced or not judged.has_good_bytes) and (obstacle := obstacles.unknown_inputs(found)):
            raise self._cannot(found, obstacle)
        return False

    def _why(self, found: Assessment) -> str:
        return f"{self.name} is {'to be compiled again, by force' if found.verdict.ok else found.verdict.summary()}"

    def _cannot(self, found: Assessment, obstacle: str) -> PrebuiltError:
        why = self._why(found)
        return PrebuiltError(f"{why}\n{UNTOUCHED}" if obstacle in why else f"{why}\n{obstacle}\n{UNTOUCHED}")

    def _make(self, found: Assessment, staged: stage.Stage) -> None:
        started, watch = time.monotonic(), Watch(found, self.known)
        if found.verdict.has_good_bytes and not self.forced:
            self.console.say(self._why(found))
            record = self._restage(found, staged)
            done = "mended" if found.verdict.state == verdict.UNTIDY else "qualified"
        elif not self.forced and (fetched := self._fetch(found, staged)):
            record, done = fetched, "taken from the store"
        else:
            record, done = self._compile(found, staged), "compiled"
            watch.require_no_change()
            self._keep(record, staged)  # before it is qualified: new thresholds then need no compile
        record = self._qualified(found, record, staged)
        if record.receipts and done == "compiled":
            self._keep(record, staged)
        if record.ours and not record.signature and not found.facts.pointers:
            record = record._replace(signature=signature(self.declaration, self.known))
        watch.require_no_change()
        self._install(record, staged)
        self.console.say(f"{self.name} {done} and recorded in {time.monotonic() - started:.1f} s")

    def _restage(self, found: Assessment, staged: stage.Stage) -> Record:
        assert found.record
        for name, output in found.facts.outputs.items():
            files.join(list(output.parts), staged.out / name)
        for name in found.record.pinned_files.keys() - found.record.outputs.keys():
            with contextlib.suppress(FileNotFoundError):
                files.join([os.path.join(self.declaration.folder, name)], staged.out / name)
        return found.record

    def _fetch(self, found: Assessment, staged: stage.Stage) -> Record | None:
        for shelf in filter(None, (store.local(), self.options.shared)):
            try:
                if record := shelf.fetch(self.declaration.name, found.facts.recipe, staged.out, staged.path):
                    self.console.say(f"{self._why(found)}\n{self.name} is in {shelf.name}")
                    return record._replace(signature=None, ours=record.ours | {"layout": self.declaration.layout()})
            except store.Miss as miss:
                if str(miss):
                    self.console.warn(f"{self.name}: not taken from {shelf.name}: {miss}")
                for partial in staged.out.iterdir():
                    partial.unlink()
        return None

    def _compile(self, found: Assessment, staged: stage.Stage) -> Record:
        with self._job(found, found.facts.recipe, staged) as job:
            if obstacle := obstacles.in_lfs(found, inputs=True):
                raise PrebuiltError(obstacle)
            self.console.say(self._why(found))
            built = job.run()
        outputs = {name: digests.of_bytes([staged.out / name]) for name in self.declaration.outputs}
        return check_file.new_record(
            self.declaration.name, found.facts.recipe, outputs, built, self.declaration.layout()
        )

    def _qualified(self, found: Assessment, record: Record, staged: stage.Stage) -> Record:
        """The record with only receipts that hold, and with the one that is asked for."""
        if not record.receipts and not self.declaration.qualification:
            return record
        from prebuilt.core import receipts
        from prebuilt.inputs.evidence import gather

        demand = self.declaration.qualification or (record is found.record and record.ours.get("qualification"))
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

    @contextlib.contextmanager
    def _job(self, found: Assessment, made_from: recipe.Recipe, staged: stage.Stage) -> Iterator[Job]:
        job = self.options.make_job(self.declaration, made_from, found.package, staged, self.console, self.options.host)
        if gpu := job.absent_gpu():
            raise _Excused(f"{self._why(found)}\n{obstacles.no_gpu(gpu)}")
        try:
            yield job
        except (PrebuiltError, OSError) as error:
            raise PrebuiltError(f"{self.name}: {explain(error)}\n{UNTOUCHED}") from None

    def _keep(self, record: Record, staged: stage.Stage) -> None:
        with contextlib.suppress(OSError):  # a full cache must not cost the build
            store.local().push(record, staged.out, staged.path)

    def _install(self, record: Record, staged: stage.Stage) -> None:
        for path in list(staged.out.iterdir()):
            if path.name not in record.pinned_files:
                path.rename(staged.path / f"extra-{path.name}")  # a script's by-product
        self._require_staged(record, staged)
        for name in record.outputs if self.declaration.chunk else ():
            files.split(staged.out / name)
        staged.install(record, self.console.say)

    def _require_staged(self, record: Record, staged: stage.Stage) -> None:
        for name, digest in record.outputs.items():
            if digests.of_bytes([staged.out / name]) != digest:
                raise PrebuiltError(f"{self.name}: {name} changed while it was copied; run scons again")

    def _push(self, shelf: store.Shelf, is_new: bool) -> None:
        """Also what was fresh already, if the store has no whole copy. Never what was only adopted."""
        with self._stage() as staged:
            found = self._assess()
            record = found.record
            if found.verdict.state != verdict.FRESH or not record or not record.ours or record.built.get("adopted"):
                return
            with contextlib.suppress(store.Miss):
                if not is_new and shelf.fetch(record.name, record.recipe, staged.out, staged.path):
                    return
            self._require_staged(self._restage(found, staged), staged)
            try:
                shelf.push(record, staged.out, staged.path)
                self.console.say(f"{self.name} pushed to {shelf.name}")
            except store.Miss as miss:
                self.console.warn(f"warning: {self.name} was not pushed to {shelf.name}: {str(miss) or 'it is down'}")
