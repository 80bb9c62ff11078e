"""An openpilot tree, as init finds it."""

import functools
import os
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from prebuilt import kinds
from prebuilt.errors import UsageError
from prebuilt.kinds.model import ModelSpec
from prebuilt.records import check_file, tinygrad_tree
from prebuilt.records.record import LegacyRecord
from prebuilt.storage import files, git
from prebuilt.workstation.init.source import Source


class Host:
    def __init__(self, root: Path) -> None:
        layouts = [(root / prefix / "selfdrive" / "modeld").resolve() for prefix in ("", "openpilot")]
        modeld = next((folder for folder in layouts if (folder / "models").is_dir()), None)
        if modeld is None or not modeld.is_relative_to(root):
            raise UsageError(
                f"{root} has no selfdrive/modeld/models, with or without openpilot/", "name the tree's root"
            )
        self.root, self.modeld, self.models = root, modeld, modeld / "models"
        self.examples = root / tinygrad_tree.CHECKOUT / "examples" / "openpilot"
        self.sconscript = Source(modeld / "SConscript")
        self.check_script = modeld / "prebuilt_models.py"

    def name(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    def module(self, dotted: str) -> Source:
        return Source(self.root / f"{dotted.replace('.', '/')}.py")

    def runs(self, script: Path) -> bool:
        """Whether the tree's build uses it. With no SConscript to ask, that it is there must do."""
        return script.is_file() and (script.name in self.sconscript.text or not self.sconscript.exists)

    def is_chunked(self, pickle: str) -> bool:
        path = self.models / pickle
        return Path(f"{path}{files.MANIFEST}").exists() or (not path.exists() and "chunk" in self.sconscript.text)

    @functools.cached_property
    def daemon_text(self) -> str:
        paths = [*self.modeld.glob("*modeld.py"), *self.modeld.glob("helpers.py")]
        return "".join(path.read_text(errors="replace") for path in paths if not path.name.startswith("compile"))

    def onnx_names(self) -> list[str]:
        present = {files.whole_name(path.name) for path in self.models.iterdir()}
        return sorted(name.removesuffix(".onnx") for name in present if name.endswith(".onnx"))

    def built_names(self) -> list[str]:
        """The models that have a record, or an ONNX file and its pickle."""
        recorded = [
            record.name
            for record in check_file.in_folder(self.models).records()
            if isinstance(record, LegacyRecord) or isinstance(kinds.spec_of(record.recipe), ModelSpec)
        ]
        return sorted({*recorded, *(n for n in self.onnx_names() if files.exists(self.models / f"{n}_tinygrad.pkl"))})

    def committed_without_record(self) -> list[str]:
        """The pickles in models/ that git tracks and no record names."""
        if not git.succeeds(self.models, "rev-parse"):
            return []
        tracked = os.fsdecode(git.output(self.models, "ls-files", "-z", ":(glob)*.pkl*")).split("\0")
        recorded = {name for record in check_file.in_folder(self.models).records() for name in record.outputs}
        return sorted(
            name for name in set(map(files.whole_name, tracked)) - recorded if files.exists(self.models / name)
        )

    def compile_inputs(self) -> Iterator[Path]:
        """Every ONNX file of the tree, and every script that seems to compile with tinygrad."""
        for folder, names in check_file.walk(str(self.root)):
            if os.path.relpath(folder, self.root).split(os.sep)[0] != "site_scons":
                paths = (Path(folder, name) for name in sorted(set(map(files.whole_name, names))))
                yield from (path for path in paths if path.suffix == ".onnx" or _is_compile_script(path))


def _is_compile_script(path: Path) -> bool:
    is_named_so = fnmatch(path.name, "*compile*.py") and not path.name.startswith("test_")
    return is_named_so and path.is_file() and b"tinygrad" in path.read_bytes()
