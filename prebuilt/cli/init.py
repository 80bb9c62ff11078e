"""Wire an openpilot tree up, and print the lines to add. Run it again to upgrade what it wrote."""

import argparse
import ast
import string
from pathlib import Path

from prebuilt import kinds
from prebuilt.errors import PrebuiltError, UsageError
from prebuilt.kinds.model import ModelSpec
from prebuilt.records import check_file
from prebuilt.records.record import LegacyRecord
from prebuilt.storage import digests, documents, durable, files
from prebuilt.verify.declarations import standard_model
from prebuilt.version import VERSION

_PACKAGE = Path(__file__).parent.parent
_MARK = "# Written by `prebuilt init`, which upgrades it unless it is edited: "
_SHEBANG = "#!/usr/bin/env python3\n"
_VENDORED = "vendored.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", nargs="?", default=".", metavar="PATH", help="the tree's root (default: .)")
    parser.add_argument("--vendor", action="store_true", help="also copy this package into site_scons/, for devices")


def run(arguments: argparse.Namespace) -> int:
    root = Path(arguments.root).resolve()
    layouts = [(root / prefix / "selfdrive" / "modeld").resolve() for prefix in ("", "openpilot")]
    modeld = next((folder for folder in layouts if (folder / "models").is_dir()), None)
    if modeld is None or not modeld.is_relative_to(root):
        raise UsageError(f"{root} has no selfdrive/modeld/models, with or without openpilot/", "name the tree's root")
    models = _models(modeld / "models")
    vendored = root / "site_scons" / "prebuilt"
    if arguments.vendor or (vendored / _VENDORED).exists():
        _vendor(vendored)
    _write(root, root / "site_scons" / "site_tools" / "prebuilt_models.py", _template("tool"))
    if (script := modeld / "prebuilt_models.py").exists():
        depth = len(modeld.relative_to(root).parts) - 1
        text = string.Template(_template("script")).substitute(depth=depth, names=_listed_names(script) or models)
        _write(root, script, text, _SHEBANG)
    print(_instructions(root, modeld, models or ["dmonitoring_model"], vendored.exists()))
    return 0


def _template(name: str) -> str:
    return (_PACKAGE / "cli" / "templates" / f"{name}.txt").read_text()


def _models(folder: Path) -> list[str]:
    """Those that have a record or a pickle; failing that, every ONNX file."""
    present = {files.whole_name(path.name) for path in folder.iterdir()}
    sources = [name.removesuffix(".onnx") for name in sorted(present) if name.endswith(".onnx")]
    recorded = [
        record.name
        for record in check_file.in_folder(folder).records()
        if isinstance(record, LegacyRecord) or isinstance(kinds.spec_of(record.recipe), ModelSpec)
    ]
    return sorted({*recorded, *(name for name in sources if f"{name}_tinygrad.pkl" in present)}) or sources


def _listed_names(script: Path) -> list[str] | None:
    try:
        for node in ast.parse(script.read_bytes()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "MODEL_NAMES":
                return list(ast.literal_eval(node.value))
    except (SyntaxError, ValueError, TypeError):
        pass
    return None


def _is_as_written(path: Path) -> bool:
    before, mark, rest = path.read_text(errors="replace").partition(_MARK)
    checksum, _, body = rest.partition("\n")
    return bool(mark) and before in ("", _SHEBANG) and checksum == digests.sha256(body.encode())[:12]


def _write(root: Path, path: Path, body: str, first_line: str = "") -> None:
    name = path.relative_to(root)
    if path.exists() and not _is_as_written(path):
        path = path.with_name(f"{path.name}.new")
        if path.exists() and not _is_as_written(path):
            print(f"kept {name} and {name}.new, which are yours")
            return
        print(f"kept your {name}; to use ours: mv {name}.new {name}")
    else:
        print(f"wrote {name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    durable.replace(path, f"{first_line}{_MARK}{digests.sha256(body.encode())[:12]}\n{body}".encode())
    if first_line:
        path.chmod(0o755)


def _sources(folder: Path) -> dict[str, str]:
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {
        str(path.relative_to(folder)): digests.sha256(path.read_bytes().replace(b"\r\n", b"\n"))
        for path in paths
        if path.name != _VENDORED and not path.name.startswith(".")
    }


def _vendor(destination: Path) -> None:
    if destination.resolve() == _PACKAGE.resolve():
        print("kept site_scons/prebuilt, which is the copy that is running; upgrade it from an installed one")
        return
    listing = destination / _VENDORED
    written = documents.read(listing).get("files", {}) if listing.exists() else {}
    present, wanted = _sources(destination), _sources(_PACKAGE)
    if edited := sorted(
        name for name, digest in present.items() if digest not in (written.get(name), wanted.get(name))
    ):
        raise PrebuiltError(
            f"site_scons/prebuilt/{edited[0]} is not as init wrote it", "move your work away, and run it again"
        )
    for name in wanted:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        durable.replace(destination / name, (_PACKAGE / name).read_bytes())
    for name in present.keys() - wanted.keys():
        (destination / name).unlink()
    durable.replace(listing, documents.render({"version": VERSION, "files": wanted}))
    print(f"wrote site_scons/prebuilt (scons-prebuilt {VERSION})")


def _instructions(root: Path, modeld: Path, models: list[str], vendored: bool) -> str:
    place = modeld.relative_to(root)
    settings = standard_model(str(modeld / "models"), models[0]).settings
    scripts = {"compiler": settings["compiler"], "metadata_script": settings["metadata"]}
    named = "".join(f",\n      {keyword}={f'#{path}'!r}" for keyword, path in scripts.items() if isinstance(path, str))
    lines = [
        f"\nIn {place}/SConscript, in place of the rules for these models:\n",
        "    env.Tool('prebuilt_models')",
    ]
    for name in models:
        chunk = ", chunk=True" if (modeld / "models" / f"{name}_tinygrad.pkl{files.MANIFEST}").exists() else ""
        lines.append(f"    env.PrebuiltModel({f'models/{name}.onnx'!r}, profile='qcom'{chunk}{named})")
    lines += ["\nAt the end of .gitignore:\n", f"    !/{place}/models/*.pkl*", f"    !/{place}/models/*.json"]
    if vendored:
        lines += [
            "    !/site_scons/prebuilt/",
            "    !/site_scons/prebuilt/**",
            "    /site_scons/prebuilt/**/__pycache__/",
        ]
    return "\n".join([*lines, "\nThen check it: scons prebuilt-verify"])
