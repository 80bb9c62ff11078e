"""Makes a child import exactly the sources that were hashed, the host's own scripts included."""

import hashlib
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType

import prebuilt
from prebuilt.storage import cache
from prebuilt.worker import compat
from prebuilt.worker.inject import file_observer, hooks, kernel_cache, tickets
from prebuilt.worker.inject.jits import watching
from prebuilt.worker.settings import SETTINGS


def install() -> None:
    _key_bytecode_by_content(SETTINGS.tinygrad)
    file_observer.install()
    if not SETTINGS.tinygrad:
        return
    compat.respell_flags(SETTINGS.tinygrad)
    hooks.pin_tinygrad(SETTINGS.tinygrad)
    tickets.install()
    kernel_cache.install()
    watching.install()
    if SETTINGS.stand_in:
        from prebuilt.workstation.adreno import stand_in

        stand_in.install()


def _key_bytecode_by_content(tinygrad: str | None) -> None:
    """Python trusts a .pyc whose source has the same size and mtime, and writes them into the tree."""
    standard = SourceFileLoader.get_code
    library, plugin = os.path.dirname(os.__file__) + os.sep, prebuilt.__path__[0] + os.sep

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        path = loader.path
        installed = path.startswith(library) or "site-packages" in path or "dist-packages" in path
        is_pinned = tinygrad and path.startswith(tinygrad + os.sep)
        if not is_pinned and (installed or path.startswith(plugin)) and not file_observer.is_input(path):
            return standard(loader, fullname)
        source = loader.get_data(path)
        key = hashlib.sha256(f"{sys.version}{sys.flags.optimize}".encode() + source).hexdigest()
        entry = os.path.join(SETTINGS.cache, "bytecode", key)
        code: CodeType
        if saved := cache.read_entry(entry):
            code = marshal.loads(saved)
            sys.modules["_imp"]._fix_co_filename(code, path)  # as importlib does for a moved .pyc
        else:
            code = compile(source, path, "exec", dont_inherit=True)
            cache.write_entry(entry, marshal.dumps(code))
        return code

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
