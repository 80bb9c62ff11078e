"""Reports what this process uses in the tree, to the log that prebuilt.install.events describes.

Python announces most of it to an audit hook. It does not announce a stat, a link read or a variable, so those
functions are wrapped.
"""

import atexit
import contextlib
import fcntl
import functools
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any

import prebuilt
from prebuilt.errors import Misfit
from prebuilt.install import events
from prebuilt.install.events import Kind
from prebuilt.internals import devices
from prebuilt.worker.settings import SETTINGS

_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PLUGIN = prebuilt.__path__[0]
# These search for code to import or to show. What they find is reported when it is read.
_SEARCHERS = ("importlib", "zipimport", "site", "linecache", "inspect", "importlib_metadata", "pkg_resources")
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib")
_EXISTENCE_TESTS = ("exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink", "ismount")

_seen: set[tuple[str, ...]] = set()
_reporting = threading.local()


def install() -> None:
    if not SETTINGS.root:
        return
    _report(Kind.STARTED, *sys.orig_argv)
    _installed()  # before the functions that it calls are wrapped
    for name, handler in (("stat", _on_stat), ("lstat", _on_stat), ("access", _on_test), ("readlink", _on_test)):
        _wrap(name, handler)
    _wrap_open()
    _report_unset_variables()
    sys.meta_path.insert(0, _ImportSearches())
    atexit.register(_report_tinygrad)
    sys.addaudithook(_harmless_at_exit(_audit))


def _harmless_at_exit(observe: Callable[..., None]) -> Callable[..., None]:
    """As Python ends it empties the modules that we use, while the script may still be writing its files."""
    is_finalizing, any_error = sys.is_finalizing, Exception  # even builtins go

    def guarded(*arguments: Any) -> None:
        try:
            observe(*arguments)
        except any_error:
            if not is_finalizing():
                raise

    return guarded


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Our own looks at a file are no part of the compile."""
    was, _reporting.now = getattr(_reporting, "now", False), True
    try:
        yield
    finally:
        _reporting.now = was


def _handle(handler: Callable[..., None], *arguments: Any) -> None:
    if not getattr(_reporting, "now", False):
        # A path that makes no sense fails in the script's own call, with the error that the script expects.
        with _unobserved(), contextlib.suppress(TypeError, ValueError):
            handler(*arguments)


def _report(kind: Kind, *fields: str) -> None:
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


def _is_plainly_installed(path: Any) -> bool:
    """The quick answer for most paths: tinygrad looks at every library of the system as it starts."""
    text = os.fspath(path) if hasattr(path, "__fspath__") else path
    return isinstance(text, str) and text.startswith(_installed()) and os.pardir not in text


def _name_in_tree(path: Any, dir_fd: int | None = None) -> str | None:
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


def is_input(path: str) -> bool:
    with _unobserved():
        return bool(SETTINGS.root and _name_in_tree(path))


def _library_callers() -> Iterator[FrameType]:
    """The frames between the call that is reported and the code that is responsible for it."""
    frame: FrameType | None = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if frame.f_globals is not globals():
            yield frame
            if not file.startswith((_LIBRARY, "<frozen")) or "-packages" in file:
                return
        frame = frame.f_back


def _is_search(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    if module.startswith("importlib.resources"):
        return frame.f_code.co_name == "joinpath"  # the rest is the script's own look at its data
    return module.partition(".")[0] in _SEARCHERS or module.startswith("_frozen_importlib")


def _on_read(path: Any, dir_fd: int | None = None, existence_only: bool = False) -> None:
    if not (name := _name_in_tree(path, dir_fd)):
        return
    try:
        status = os.stat(os.path.join(SETTINGS.root, name))
    except OSError:
        # To quote a syntax error, Python opens names such as <unknown> and <string>.
        is_pythons = name.endswith(">") or any(map(_is_search, _library_callers()))
        _report(Kind.SOUGHT if is_pythons else Kind.MISSED, name)
        return
    if stat.S_ISREG(status.st_mode) and not existence_only:
        _report(Kind.READ, name, events.stamp(status))
    else:
        _report(Kind.FOUND, name)


def _on_test(path: Any, dir_fd: int | None) -> None:
    if _name_in_tree(path, dir_fd) and not any(map(_is_search, _library_callers())):
        _on_read(path, dir_fd, existence_only=True)


def _on_stat(path: Any, dir_fd: int | None) -> None:
    """Unless it only asks whether the file is there, the script may use its size."""
    if isinstance(path, int) or not _name_in_tree(path, dir_fd):
        return
    callers = list(_library_callers())
    functions = {frame.f_code.co_name for frame in callers[:-1]}
    if not any(map(_is_search, callers)) and not functions & {"realpath", "resolve", "makedirs", "mkdir"}:
        _on_read(path, dir_fd, existence_only=not functions.isdisjoint(_EXISTENCE_TESTS))


def _on_write(path: Any, dir_fd: int | None = None) -> None:
    if name := _name_in_tree(path, dir_fd):
        _report(Kind.WROTE, name)


def _on_open(path: Any, flags: int, dir_fd: int | None = None) -> None:
    if isinstance(path, int):
        return
    is_new = flags & os.O_CREAT and not os.access(path, os.F_OK, dir_fd=dir_fd)
    if flags & os.O_TRUNC or is_new or flags & os.O_ACCMODE == os.O_WRONLY:
        _on_write(path, dir_fd)
    else:
        _on_read(path, dir_fd)


def _on_mkdir(path: Any, mode: int, dir_fd: int) -> None:
    if dir_fd >= 0 or not os.path.lexists(path):
        _on_write(path, dir_fd)


def _on_rename(source: Any, destination: Any, source_fd: int, destination_fd: int) -> None:
    _on_read(source, source_fd)
    _on_write(source, source_fd)
    _on_write(destination, destination_fd)


def _on_link(source: Any, destination: Any, source_fd: int, destination_fd: int) -> None:
    _on_read(source, source_fd)
    _on_write(destination, destination_fd)


def _on_listing(path: Any) -> None:
    if not (name := _name_in_tree(os.curdir if path is None else path)):
        return
    callers = list(_library_callers())
    if any(map(_is_search, callers)):
        return
    # Where glob is at work, only the names that it matches are seen by the script.
    patterns = (str(f.f_locals.get("pattern", "*")) for f in callers[:-1] if f.f_code.co_name in ("_glob1", "glob"))
    pattern = next(patterns, "*")
    folder = os.path.join(SETTINGS.root, name)
    if not os.access(folder, os.R_OK) or not os.path.isdir(folder):
        _on_read(folder)
        return
    _report(Kind.LISTED, name, "*" if os.sep in pattern or "**" in pattern else pattern, *sorted(os.listdir(folder)))


def _on_program(arguments: Any, folder: Any = None) -> None:
    *_, responsible = _library_callers()
    if not str(responsible.f_globals.get("__name__")).startswith(("tinygrad.", "prebuilt.")):
        words = [arguments] if isinstance(arguments, str | bytes | os.PathLike) else arguments
        _report(Kind.RAN, os.path.abspath(os.fsdecode(folder or os.curdir)), *map(os.fsdecode, words))


def _on_library(path: Any) -> None:
    if path and os.sep in os.fsdecode(path):
        _on_read(path)


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": lambda path, mode, flags: _on_open(path, flags),
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "os.chdir": lambda path: _on_test(path, None),
    "os.mkdir": _on_mkdir,
    "os.remove": _on_write,
    "os.rename": _on_rename,
    "os.link": _on_link,
    "os.symlink": lambda source, destination, dir_fd: _on_write(destination, dir_fd),
    "import": lambda name, path, *_: _on_library(path),  # with a path, a compiled extension
    "ctypes.dlopen": _on_library,
    "sqlite3.connect": lambda path: _on_open(path, os.O_RDWR | os.O_CREAT),
    "subprocess.Popen": lambda program, arguments, folder, variables: _on_program(arguments, folder),
    "os.posix_spawn": lambda program, arguments, variables: _on_program(arguments),
    "os.exec": lambda program, arguments, variables: _on_program(arguments),
    "os.system": lambda line: _on_program(["sh", "-c", line]),
}


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS:
        _handle(_HANDLERS[event], *arguments)


def _replace(name: str, function: Callable[..., Any]) -> None:
    original = getattr(os, name)
    setattr(os, name, functools.wraps(original)(function))
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if original in abilities:  # shutil looks its functions up in these
            abilities.add(function)


def _wrap(name: str, handler: Callable[[Any, int | None], None]) -> None:
    original = getattr(os, name)

    @_harmless_at_exit
    def observe(path: Any, dir_fd: int | None) -> None:
        if not _is_plainly_installed(path):
            _handle(handler, path, dir_fd)

    def wrapped(path: Any, *arguments: Any, **options: Any) -> Any:
        observe(path, options.get("dir_fd"))
        return original(path, *arguments, **options)

    _replace(name, wrapped)


def _wrap_open() -> None:
    """Its audit event leaves out the folder that the path starts from."""
    original, is_finalizing = os.open, sys.is_finalizing

    def wrapped(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if is_finalizing():  # then it is left to the audit hook
            return original(path, flags, mode, dir_fd=dir_fd)
        _handle(_on_open, path, flags, dir_fd)
        with _unobserved():
            return original(path, flags, mode, dir_fd=dir_fd)

    _replace("open", wrapped)


def _report_unset_variables() -> None:
    original = os._Environ.__getitem__

    def look_up(variables: Any, name: Any) -> Any:
        try:
            return original(variables, name)
        except KeyError:
            if name in SETTINGS.withheld:
                _handle(_report, Kind.UNSET, name)
            raise

    os._Environ.__getitem__ = look_up  # type: ignore[method-assign]


class _ImportSearches:
    """Finds nothing. On a far machine, its reports tell which modules the near one has yet to send."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> None:
        if SETTINGS.is_far:
            _handle(self._report_places, name.rpartition(".")[2], sys.path if path is None else path)

    def _report_places(self, module: str, folders: Sequence[str]) -> None:
        for folder in filter(None, map(_name_in_tree, folders)):
            _report(Kind.SOUGHT, os.path.join(folder, f"{module}.py"))


def _report_tinygrad() -> None:
    if not (package := getattr(sys.modules.get("tinygrad"), "__file__", None)):
        return
    with _unobserved(), contextlib.suppress(Misfit):  # the pickle still names its device
        _report(Kind.TINYGRAD, os.path.realpath(os.path.dirname(package)))
        for name in devices.opened():
            _report(Kind.DEVICE, devices.with_renderer(name), devices.chosen())
