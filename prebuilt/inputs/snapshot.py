"""A cached view of a tree, so that files which builds share are read once. Take a new one after any write."""

import os
from collections import defaultdict

from prebuilt.errors import PrebuiltError
from prebuilt.inputs import imports
from prebuilt.protocol import STAGE_PREFIX
from prebuilt.records import check_file, tinygrad_tree
from prebuilt.records.verdict import Output
from prebuilt.storage import files
from prebuilt.storage.digests import Digests


class Snapshot:
    def __init__(self, digests: Digests) -> None:
        self.digests = digests
        self.vouching: set[str] = set()  # the generated inputs whose makers are being assessed
        self._check_files: dict[str, check_file.CheckFile] = {}
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._tinygrads: dict[tuple[str, str | None], dict[str, str]] = {}
        self._closures: dict[tuple[object, ...], dict[str, str]] = {}

    def check_file(self, folder: str) -> check_file.CheckFile:
        if folder not in self._check_files:
            self._check_files[folder] = check_file.in_folder(folder)
        return self._check_files[folder]

    def tinygrad(self, package: str, scope: str | None) -> dict[str, str]:
        if (package, scope) not in self._tinygrads:
            paths = tinygrad_tree.list_files(package, scope)
            self._tinygrads[package, scope] = tinygrad_tree.digest_files(paths, self.digests)
        return self._tinygrads[package, scope]

    def imports(self, script: str, import_path: list[str], ignored: list[str]) -> dict[str, str]:
        key = script, *import_path, None, *ignored
        if key not in self._closures:
            self._closures[key] = imports.closure(script, import_path, ignored, self.digests)
        return self._closures[key]

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = defaultdict(list)
            for name in os.listdir(folder) if os.path.isdir(folder) else ():
                listing[STAGE_PREFIX if name.startswith(STAGE_PREFIX) else files.whole_name(name)].append(name)
            self._listings[folder] = dict(listing)
        return self._listings[folder]

    def has_stage(self, folder: str) -> bool:
        return STAGE_PREFIX in self._listing(folder)

    def output(self, folder: str, name: str, recorded: str | None, chunk: bool | None) -> Output:
        present = set(self._listing(folder).get(name, ()))
        path, manifest = os.path.join(folder, name), name + files.MANIFEST
        if not present & {name, manifest}:
            return Output()
        output = self._read(path, manifest in present)
        if {name, manifest} <= present and output.digest != recorded:
            whole = self._read(path, False)
            if whole.digest == recorded:
                return whole._replace(clutter=(f"the stray {manifest} hides the good {name}",))
        used = set(map(os.path.basename, output.parts)) | {manifest}
        clutter = [f"{stray} is left over" for stray in sorted(present - used)]
        if chunk is not None and chunk != (manifest in present):
            clutter.append(f"{name} is declared {'in chunks, but is whole' if chunk else 'whole, but is in chunks'}")
        return output._replace(clutter=tuple(clutter))

    def _read(self, path: str, chunked: bool) -> Output:
        try:
            parts = files.parts(path) if chunked else [path]
            content = self.digests.of_parts(parts)
        except PrebuiltError as error:
            return Output(fault=str(error), in_lfs=isinstance(error, files.PointerError))
        except FileNotFoundError:
            return Output()  # a link to nothing
        return Output(content.digest, tuple(parts), in_lfs=content.is_pointer)
