"""What all observers of files share: a path's name in the tree, who asked for it, and the log."""

import contextlib
import fcntl
import functools
import os
import shutil
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import prebuilt
from prebuilt.install import events
from prebuilt.install.events import Kind
from prebuilt.worker.settings import SETTINGS

_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PLUGIN = prebuilt.__path__[0]
# These search for code to import or to show. What they find is reported when it is read.
_SEARCHERS = (
    "importlib",
    "zipimport",
    "site",
    "importlib_metadata",
    "pkg_resources",
    "inspect",
    "traceback",
    "warnings",
)
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib")
_MOST_LINKS = 40  # in one path, as Linux has it

_seen: set[tuple[str, ...]] = set()
_reporting = threading.local()


def harmless_at_exit(observe: Callable[..., None]) -> Callable[..., None]:
    """Ignore our errors during shutdown, when Python clears our modules but the script may still be writing."""
    is_finalizing, any_error = sys.is_finalizing, Exception  # bind them now: even builtins are cleared

    def guarded(*arguments: Any) -> None:
        try:
            observe(*arguments)
        except any_error:
            if not is_finalizing():
                raise

    return guarded


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Do not report our own file accesses as the compile's."""
    was, _reporting.now = getattr(_reporting, "now", False), True
    try:
        yield
    finally:
        _reporting.now = was


def handle(handler: Callable[..., None], *arguments: Any) -> None:
    if not getattr(_reporting, "now", False):
        # Ignore an invalid path, so that the script's own call raises the error that it expects.
        with unobserved(), contextlib.suppress(TypeError, ValueError):
            handler(*arguments)


def report(kind: Kind, *fields: str) -> None:
    if (kind, *fields) not in _seen:
        _seen.add((kind, *fields))
        events.append(os.path.join(SETTINGS.scratch, events.LOG), kind, *fields)


@functools.cache
def _installed() -> tuple[str, ...]:
    """Folders that hold no input, even where they lie in the tree, as a .venv does."""
    import site

    pythons = (sys.prefix, sys.base_prefix, *site.getsitepackages())
    folders = (*pythons, *_SYSTEM_LIBRARIES, _PLUGIN, SETTINGS.cache, SETTINGS.scratch)
    spellings = {spelled + os.sep for each in folders for spelled in (each, os.path.realpath(each))}
    return tuple(each for each in spellings if not (SETTINGS.root + os.sep).startswith(each))


def is_plainly_installed(path: Any) -> bool:
    """A quick test that a path is outside the inputs. tinygrad looks at every system library as it starts."""
    text = os.fspath(path) if hasattr(path, "__fspath__") else path
    return isinstance(text, str) and text.startswith(_installed()) and os.pardir not in text


def name_in_tree(path: Any, dir_fd: int | None = None) -> str | None:
    if isinstance(path, int):
        path, dir_fd = "", path
    try:
        start = os.getcwd() if dir_fd is None or dir_fd < 0 else _path_of(dir_fd)
    except OSError:
        start = os.devnull
    absolute = os.path.join(start, os.fsdecode(path))
    is_outside = "\0" in absolute or os.path.normpath(absolute).startswith(_installed())
    return None if is_outside else events.name_under(SETTINGS.root, absolute)


def _path_of(descriptor: int) -> str:
    if hasattr(fcntl, "F_GETPATH"):  # macOS, which has no /proc
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")


def lasting_name(path: Any, dir_fd: int | None = None) -> str | None:
    """A path's name in the tree, avoiding links and folders that the compile made and may remove."""
    name = name_in_tree(path, dir_fd)
    for _ in range(_MOST_LINKS):
        if not name or not (shorter := _past_a_detour(name)):
            break
        name = name_in_tree(shorter)
    return name


def _past_a_detour(name: str) -> str | None:
    path, parts = SETTINGS.root, name.split(os.sep)
    for number, part in enumerate(parts):
        folder, path, rest = path, os.path.join(path, part), parts[number + 1 :]
        try:
            status = os.lstat(path)
        except OSError:
            return None
        if stat.S_ISLNK(status.st_mode) and SETTINGS.period.until(time.time_ns())(status.st_ctime_ns):
            return os.path.join(folder, os.readlink(path), *rest)
        if stat.S_ISDIR(status.st_mode) and rest[:1] == [os.pardir] and part not in ("", os.curdir, os.pardir):
            return os.path.join(folder, *rest[1:])
    return None


def is_input(path: str) -> bool:
    with unobserved():
        return bool(SETTINGS.root and name_in_tree(path))


def is_trees_program(program: str) -> bool:
    with unobserved():
        return is_input(shutil.which(program) or os.devnull)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_trees_code(frame: FrameType) -> bool:
    is_generated = frame.f_code.co_filename.startswith("<") and module_of(frame) != "__main__"
    is_foreign = is_generated or module_of(frame).partition(".")[0] == "tinygrad"
    return not is_foreign and bool(name_in_tree(frame.f_code.co_filename))


def library_callers() -> Iterator[FrameType]:
    """The frames between the call that is reported and the code that is responsible for it."""
    frame: FrameType | None = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if not module_of(frame).startswith(__package__):
            yield frame
            if not file.startswith((_LIBRARY, "<frozen")) or "-packages" in file:
                return
        frame = frame.f_back


def is_search(frame: FrameType) -> bool:
    module = module_of(frame)
    if module.startswith("importlib.resources"):
        return frame.f_code.co_name == "joinpath"  # the rest is the script's own look at its data
    return module.partition(".")[0] in _SEARCHERS or module.startswith("_frozen_importlib")
