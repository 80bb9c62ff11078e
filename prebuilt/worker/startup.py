"""Makes a child import exactly the sources that were hashed, the host's own scripts included."""

import hashlib
import json
import marshal
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from prebuilt.core import cache
from prebuilt.worker import compat

# Written by jobs/environment.py.
SETTINGS: dict[str, Any] = json.loads(os.environ.get("PREBUILT_CHILD", "{}"))
_after_import: dict[str, Callable[[Any], None]] = {}


def install() -> None:
    tinygrad = SETTINGS.get("tinygrad")
    _key_bytecode_by_content(tinygrad)
    if not tinygrad:
        return
    compat.respell_flags(tinygrad)
    sys.meta_path.insert(0, _PinnedTinygrad(tinygrad))
    _after_import["tinygrad.device"] = _checksum_binaries
    if SETTINGS.get("stand_in"):
        from prebuilt.worker.adreno import stand_in

        _after_import.update(stand_in.hooks(SETTINGS))


class _PinnedTinygrad:
    """Wins over any other tinygrad on sys.path."""

    def __init__(self, package: str) -> None:
        self.parent = os.path.dirname(package)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "tinygrad":
            return PathFinder.find_spec(name, [self.parent])
        if name not in _after_import:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _HookedLoader(name, spec.origin)
        return spec


class _HookedLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _after_import[self.name](module)


def _checksum_binaries(device: Any) -> None:
    """tinygrad's own table of compiled kernels would hand back a damaged one."""

    def entry(compiler: str, source: str) -> str:
        return os.path.join(SETTINGS["kernels"], hashlib.sha256(f"{compiler}\0{source}".encode()).hexdigest())

    device.diskcache_get = lambda compiler, source: cache.read_entry(entry(compiler, source))
    device.diskcache_put = lambda compiler, source, binary: cache.write_entry(entry(compiler, source), binary)


def _key_bytecode_by_content(tinygrad: str | None) -> None:
    """Python trusts a .pyc whose source has the same size and mtime, and writes them into the tree."""
    standard = SourceFileLoader.get_code
    library = os.path.dirname(os.__file__) + os.sep

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        path = loader.path
        installed = path.startswith(library) or "site-packages" in path or "dist-packages" in path
        if not (tinygrad and path.startswith(tinygrad + os.sep)):
            if installed or fullname.startswith("prebuilt."):
                return standard(loader, fullname)
            with open(SETTINGS["imported"], "ab") as imported:  # for the parent to hold against the recipe
                imported.write(os.fsencode(os.path.realpath(path)) + b"\0")
        source = loader.get_data(path)
        key = hashlib.sha256(f"{sys.version}{sys.flags.optimize}".encode() + source).hexdigest()
        entry = os.path.join(SETTINGS["cache"], "bytecode", key)
        code: CodeType
        if saved := cache.read_entry(entry):
            code = marshal.loads(saved)
            sys.modules["_imp"]._fix_co_filename(code, path)  # as importlib does for a moved .pyc
        else:
            code = compile(source, path, "exec", dont_inherit=True)
            cache.write_entry(entry, marshal.dumps(code))
        return code

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
