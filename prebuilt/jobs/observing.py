"""Watches a compile, and sums up what its processes reported."""

import contextlib
import functools
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from prebuilt.errors import PrebuiltError
from prebuilt.install import events
from prebuilt.install.events import Event, Kind
from prebuilt.jobs import launcher
from prebuilt.jobs.job import Job
from prebuilt.jobs.shell_reader import Reader
from prebuilt.jobs.tasks import startup
from prebuilt.storage import clock, documents, typed

SIGHTINGS = "sightings.json"  # in the stage


class Sightings(NamedTuple):
    """What a compile used, on whichever machine it ran. Names are as in the log, and its own files are left out."""

    read: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()  # after it was read
    found: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()
    sought: tuple[str, ...] = ()
    no_modules: tuple[str, ...] = ()
    listed: tuple[tuple[str, ...], ...] = ()  # each a folder, a pattern, and names from the folder
    made: tuple[str, ...] = ()
    unset: tuple[str, ...] = ()
    unseen: tuple[str, ...] = ()

    def save(self, job: Job) -> None:
        (job.stage.path / SIGHTINGS).write_bytes(documents.canonical(typed.to_json(self)))
        job.since_compile = clock.start_period(job.stage.path)


def sightings_of(job: Job) -> Sightings:
    path = job.stage.path / SIGHTINGS
    return typed.parse(Sightings, documents.read(path), path) if path.exists() else Sightings()


def log_of(job: Job) -> Path:
    return job.stage.path / events.LOG


@contextlib.contextmanager
def observed(job: Job) -> Iterator[None]:
    """Observe the job's children during the block. What they used is saved even if the compile fails."""
    environment, log = job.environment, log_of(job)
    before = environment.settings, environment.variables, environment.python
    given = environment.for_child(job.stage.path).keys()
    withheld = tuple(sorted(job.invocation.variables.keys() - given))
    log.write_bytes(b"")
    compiling = clock.start_period(job.stage.path)
    root = job.declaration.root
    rule = os.path.relpath(os.path.join(job.declaration.folder, job.declaration.name), root)
    environment.settings = environment.settings._replace(
        root=root, rule=rule, period=compiling, withheld=withheld, is_far=job.invocation.is_far
    )
    with tempfile.TemporaryDirectory(prefix="prebuilt-") as folder:
        settings = {startup.VARIABLE: environment.for_child(job.stage.path)[startup.VARIABLE]}
        environment.python = str(launcher.add_python(Path(folder), settings))
        search_path = os.pathsep.join([os.path.dirname(environment.python), environment.variables["PATH"]])
        environment.variables = environment.variables | {"PATH": search_path}
        try:
            yield
        finally:
            pythons = _read_programs(job)
            environment.settings, environment.variables, environment.python = before
            reported = events.read(log)
            _sum_up(reported, root, compiling.until(clock.file_time(job.stage.path))).save(job)
    _require_hooks(pythons, reported)


def _reader(job: Job) -> Reader:
    variables = job.environment.variables | job.environment.flags
    return Reader(job.declaration.root, variables, functools.partial(events.append, str(log_of(job))))


def read_command(job: Job, command: str) -> None:
    """Before the command runs, log the files that its text names, and make its programs log their arguments."""
    reader, environment = _reader(job), job.environment
    assignments = (f"{name}={shlex.quote(value)}" for name, value in environment.flags.items())  # one may name a file
    reader.text("\n".join([*assignments, command]), job.declaration.root)
    for words in reader.pythons:
        events.append(str(log_of(job)), Kind.RAN, job.declaration.root, *words)
    folder = Path(environment.python).parent
    launcher.add_reporters(folder, reader.words, environment.variables["PATH"], log_of(job), environment.cache)


def _read_programs(job: Job) -> list[list[str]]:
    """Report what the programs' arguments name. Returns the arguments of the Pythons among them."""
    reader = _reader(job)
    for folder, *words in dict.fromkeys(fields for kind, fields in events.read(log_of(job)) if kind is Kind.RAN):
        reader.program(words, folder)
    return reader.pythons


def _require_hooks(pythons: list[list[str]], reported: list[Event]) -> None:
    def script(words: tuple[str, ...] | list[str]) -> str:
        return next((os.path.basename(word) for word in words[1:] if not word.startswith("-")), "")

    hooked = {script(fields) for kind, fields in reported if kind is Kind.STARTED}
    for words in pythons:
        is_known = script(words).isprintable()  # otherwise the name comes from an expansion that we could not follow
        if script(words) and (script(words) not in hooked if is_known else not hooked):
            raise PrebuiltError(
                f"`{' '.join(words[:4])}` ran without our hooks, so what it read and used is unknown",
                "start it as plain python3, without -S",
            )


def _sum_up(reported: list[Event], root: str, is_during: Callable[[int], bool]) -> Sightings:
    def status(name: str) -> os.stat_result | None:
        try:
            return os.stat(os.path.join(root, name))
        except OSError:
            return None

    def is_new(name: str) -> bool:
        return (now := status(name)) is None or is_during(now.st_ctime_ns)

    def named(kind: Kind) -> list[str]:
        return list(dict.fromkeys(fields[0] for each, fields in reported if each is kind))

    # The shell's text may name a write that never ran, so count only files that are new.
    made = {os.path.normpath(name) for name in named(Kind.WROTE) if is_new(name)}
    made |= {os.path.normpath(name) for name in named(Kind.SOUGHT) if status(name) and is_new(name)}

    def is_made(name: str) -> bool:
        return any(str(each) in made for each in (Path(os.path.normpath(name)), *Path(name).parents))

    stamps: dict[str, set[str]] = {}
    for kind, fields in reported:
        if kind is Kind.READ or (kind is Kind.NAMED and not is_made(fields[0])):
            name, stamp, changed_at = fields
            was_there = not is_during(int(changed_at))
            is_temporary = not was_there and (is_made(name) or not status(name))
            if not is_temporary:
                stamps.setdefault(name, set()).add(stamp)
    changed = [name for name, seen in stamps.items() if not (now := status(name)) or seen != {events.stamp(now)}]
    return Sightings(
        read=tuple(stamps),
        changed=tuple(changed),
        found=tuple(name for name in named(Kind.FOUND) if not is_made(name)),
        missed=tuple(name for name in named(Kind.MISSED) if not is_made(name)),
        sought=tuple(name for name in named(Kind.SOUGHT) if not is_made(name)),
        no_modules=tuple(name for name in named(Kind.NO_MODULE) if not is_made(name) and not status(name)),
        listed=tuple(dict.fromkeys(f for kind, f in reported if kind is Kind.LISTED and not is_made(f[0]))),
        made=tuple(sorted(made)),
        unset=tuple(named(Kind.UNSET)),
        unseen=tuple(sorted(named(Kind.UNSEEN))),
    )
