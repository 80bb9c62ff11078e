"""Finds the compilers and libraries that tinygrad needs."""

import importlib.metadata
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from typing import NamedTuple

from prebuilt.storage import digests, files


class Compiler(NamedTuple):
    path: str
    version: str


def find_clang(search_path: str, cache: str, named: str | None = None) -> Compiler | None:
    """The system's clang, or else the one inside the ziglang wheel."""
    program = shutil.which(named or "clang", path=search_path)
    if program is None and not named:
        program = wheel_clang(cache)
    if program is None:
        return None
    output = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    return Compiler(program, output.partition("\n")[0].partition(" (http")[0])


def wheel_clang(cache: str) -> str | None:
    zig = package_folder("ziglang")
    return zig and _zig_wrapper(os.path.join(zig, "zig"), cache)


def _zig_wrapper(zig: str, cache: str) -> str:
    """A script that runs `zig clang`, because tinygrad takes CC as a single word."""
    return script("clang", f'#!/bin/sh\nexec {shlex.quote(zig)} clang "$@"\n', cache)


def script(name: str, text: str, cache: str) -> str:
    """The path of an executable file with this text."""
    data = os.fsencode(text)
    path = os.path.join(cache, "toolchain", f"{name}-{digests.sha256(data)[:12]}")
    if not os.access(path, os.X_OK) or digests.of_bytes([path]) != digests.sha256(data):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with files.replacing(path, racing=True) as partial:
            # A child process writes it. If another thread forked while we had it open, running it would fail with "text
            # file busy".
            subprocess.run(["/bin/sh", "-c", 'command -p cat > "$0"', partial], input=data, check=True)
            os.chmod(partial, 0o755)
    return path


def package_folder(name: str) -> str | None:
    spec = importlib.util.find_spec(name)
    return next(iter(spec.submodule_search_locations or ()), None) if spec else None


def mesa_library() -> str | None:
    folder = package_folder("tinymesa")
    return folder and os.path.join(folder, f"libtinymesa.{'dylib' if sys.platform == 'darwin' else 'so'}")


def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
