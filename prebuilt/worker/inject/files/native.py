"""The programs and the native code that a script runs, whose own reads no hook of Python's can see."""

import os
from collections.abc import Callable
from typing import Any

from prebuilt.install.events import Kind
from prebuilt.worker.inject.files.opening import on_read
from prebuilt.worker.inject.files.reporting import is_trees_code, is_trees_program, library_callers, module_of, report

# These run programs only to ask about the machine.
_SURVEYORS = ("platform", "ctypes.util", "uuid")
# These are often given a path, which their native code opens.
_NATIVE_READERS = ("onnxruntime", "cv2", "h5py", "safetensors", "torch", "tensorflow", "pyarrow")


def _on_program(program: Any, arguments: Any, folder: Any = None) -> None:
    given = [arguments] if isinstance(arguments, str | bytes | os.PathLike) else arguments
    words = list(map(os.fsdecode, [program, *given[1:]]))
    *library, responsible = map(module_of, library_callers())
    is_toolchain = responsible.startswith(("tinygrad.", "prebuilt.")) or any(name in _SURVEYORS for name in library)
    if not is_toolchain or is_trees_program(words[0]):
        report(Kind.RAN, os.path.abspath(os.fsdecode(folder or os.curdir)), *words)


def _on_library(path: Any) -> None:
    if path and os.sep in os.fsdecode(path):
        on_read(path)


def _on_import(name: str, path: Any, *_: Any) -> None:
    """Report an imported native library. Only a compiled extension has a `path`."""
    _on_library(path)
    if (package := name.partition(".")[0]) in _NATIVE_READERS and path:
        report(Kind.UNSEEN, package)


def _on_native_function(*_: Any) -> None:
    *library, responsible = library_callers()
    is_importing = any(frame.f_code.co_name == "<module>" for frame in library)  # ctypes looks up a few for itself
    if is_trees_code(responsible) and not is_importing:
        report(Kind.UNSEEN, "ctypes")


HANDLERS: dict[str, Callable[..., None]] = {
    "import": _on_import,
    "ctypes.dlopen": _on_library,
    "ctypes.dlsym": _on_native_function,
    "subprocess.Popen": lambda program, arguments, folder, variables: _on_program(program, arguments, folder),
    "os.posix_spawn": lambda program, arguments, variables: _on_program(program, arguments),
    "os.exec": lambda program, arguments, variables: _on_program(program, arguments),
    "os.system": lambda line: _on_program("sh", ["sh", "-c", line]),
}
