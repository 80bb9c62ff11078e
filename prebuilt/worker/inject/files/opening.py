"""The files that a script opens, writes, tests or measures."""

import functools
import os
import stat
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from prebuilt.install import events
from prebuilt.install.events import Kind
from prebuilt.worker.inject.files.reporting import (
    handle,
    harmless_at_exit,
    is_plainly_installed,
    is_search,
    lasting_name,
    library_callers,
    name_in_tree,
    report,
    unobserved,
)
from prebuilt.worker.settings import SETTINGS

_EXISTENCE_TESTS = ("exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink", "ismount")


def install() -> None:
    for name, handler in (("stat", on_stat), ("lstat", on_stat), ("access", on_test), ("readlink", on_test)):
        _wrap(name, handler)
    _wrap_open()


def on_read(path: Any, dir_fd: int | None = None, existence_only: bool = False) -> None:
    if not (name := lasting_name(path, dir_fd)):
        return
    try:
        status = os.stat(os.path.join(SETTINGS.root, name))
    except OSError:
        # To quote a syntax error, Python opens names such as <unknown> and <string>.
        is_pythons = name.endswith(">") or _is_looking_for_code(name, list(library_callers()))
        report(Kind.SOUGHT if is_pythons else Kind.MISSED, name)
        return
    if stat.S_ISREG(status.st_mode) and not existence_only:
        report(Kind.READ, name, *events.state(status))
    else:
        report(Kind.FOUND, name)


def _is_looking_for_code(name: str, callers: list[FrameType]) -> bool:
    """Whether a failed open was only Python's search for code.

    A loader's failed read of a source is not: the script named it.
    """
    is_named = not name.endswith(".pyc") and callers[0].f_code.co_name == "get_data"
    return not is_named and any(map(is_search, callers))


def on_test(path: Any, dir_fd: int | None) -> None:
    if name_in_tree(path, dir_fd) and not any(map(is_search, library_callers())):
        on_read(path, dir_fd, existence_only=True)


def on_stat(path: Any, dir_fd: int | None) -> None:
    """Report a stat as a read, since the script may use the size, unless it only tests that the file exists."""
    if isinstance(path, int) or not name_in_tree(path, dir_fd):
        return
    callers = list(library_callers())
    functions = {frame.f_code.co_name for frame in callers[:-1]}
    if not any(map(is_search, callers)) and not functions & {"realpath", "resolve", "makedirs", "mkdir"}:
        on_read(path, dir_fd, existence_only=not functions.isdisjoint(_EXISTENCE_TESTS))


def _on_write(path: Any, dir_fd: int | None = None) -> None:
    if name := name_in_tree(path, dir_fd):
        report(Kind.WROTE, name)


def on_open(path: Any, flags: int, dir_fd: int | None = None) -> None:
    if isinstance(path, int):
        return
    is_new = flags & os.O_CREAT and not os.access(path, os.F_OK, dir_fd=dir_fd)
    if flags & os.O_TRUNC or is_new or flags & os.O_ACCMODE == os.O_WRONLY:
        _on_write(path, dir_fd)
    else:
        on_read(path, dir_fd)


def _on_mkdir(path: Any, mode: int, dir_fd: int) -> None:
    if dir_fd >= 0 or not os.path.lexists(path):
        _on_write(path, dir_fd)


def _on_rename(source: Any, destination: Any, source_fd: int, destination_fd: int) -> None:
    on_read(source, source_fd)
    _on_write(source, source_fd)
    _on_write(destination, destination_fd)


def _on_link(source: Any, destination: Any, source_fd: int, destination_fd: int) -> None:
    on_read(source, source_fd)
    _on_write(destination, destination_fd)


HANDLERS: dict[str, Callable[..., None]] = {
    "open": lambda path, mode, flags: on_open(path, flags),
    "os.chdir": lambda path: on_test(path, None),
    "os.mkdir": _on_mkdir,
    "os.remove": _on_write,
    "os.rename": _on_rename,
    "os.link": _on_link,
    "os.symlink": lambda source, destination, dir_fd: _on_write(destination, dir_fd),
}


def _replace(name: str, function: Callable[..., Any]) -> None:
    original = getattr(os, name)
    setattr(os, name, functools.wraps(original)(function))
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if original in abilities:  # shutil looks its functions up in these
            abilities.add(function)


def _wrap(name: str, handler: Callable[[Any, int | None], None]) -> None:
    original = getattr(os, name)

    @harmless_at_exit
    def observe(path: Any, dir_fd: int | None) -> None:
        if not is_plainly_installed(path):
            handle(handler, path, dir_fd)

    def wrapped(path: Any, *arguments: Any, **options: Any) -> Any:
        observe(path, options.get("dir_fd"))
        return original(path, *arguments, **options)

    _replace(name, wrapped)


def _wrap_open() -> None:
    """Wrap os.open, whose audit event leaves out dir_fd."""
    original, is_finalizing = os.open, sys.is_finalizing

    def wrapped(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if is_finalizing():  # then it is left to the audit hook
            return original(path, flags, mode, dir_fd=dir_fd)
        handle(on_open, path, flags, dir_fd)
        with unobserved():
            return original(path, flags, mode, dir_fd=dir_fd)

    _replace("open", wrapped)
