"""Switch an openpilot tree over: print a model SConscript for it, or with --write install that.

Run it again after an upgrade, and once in each new clone.
"""

import argparse
import itertools
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from prebuilt.errors import UsageError
from prebuilt.storage import durable
from prebuilt.workstation.init import git_setup, own_files, sconscript
from prebuilt.workstation.init.host import Host
from prebuilt.workstation.init.sconscript import Proposal
from prebuilt.workstation.init.source import Source

_VENDORED_IMPORT = "  a daemon that imports it first needs: sys.path.append(os.path.join(BASEDIR, 'site_scons'))"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", nargs="?", default=".", metavar="PATH", help="the tree's root (default: .)")
    parser.add_argument(
        "--write", action="store_true", help="install the SConscript, keeping the old one, and tell git"
    )
    parser.add_argument(
        "--vendor",
        action=argparse.BooleanOptionalAction,
        help="copy this package into site_scons/, since a device can install nothing (default: with --write)",
    )
    parser.add_argument("--flags", help="lay these over the device's flags, such as DEV=QCOM:IR3 to cross-compile")


def run(arguments: argparse.Namespace) -> int:
    host = Host(Path(arguments.root).resolve())
    vendors = (arguments.write or own_files.is_vendored(host.root)) if arguments.vendor is None else arguments.vendor
    if arguments.write:
        proposal = sconscript.propose(host, arguments.flags)
        steps = [_own_files(host, vendors), _install(host, proposal), _merge_driver(host), _gaps(proposal)]
        _say([*steps, ["next: run scons"]], sys.stdout)
    elif ".Prebuilt" in host.sconscript.text and not arguments.flags:  # already switched
        _say([_own_files(host, vendors), _merge_driver(host)], sys.stdout)
    else:
        _say([_own_files(host, vendors), _merge_driver(host), _preview(host, arguments.flags)], sys.stderr)
    return 0


def _say(steps: list[Iterable[str]], stream: TextIO) -> None:
    """Each step does its work as it yields, so what was done has been said if a later one fails."""
    for message in itertools.chain(*steps):
        print(message, file=stream, flush=True)


def _own_files(host: Host, vendors: bool) -> Iterator[str]:
    root, site = host.root, host.root / "site_scons"
    if vendors:
        yield own_files.vendor(root)
        yield _VENDORED_IMPORT
    yield own_files.write(root, site / "site_tools" / "prebuilt_models.py", own_files.template("tool"))
    is_late = (root / "SConstruct").is_file() and b"comma_arm64" in (root / "SConstruct").read_bytes()
    arch, place = "comma_arm64" if is_late else "larch64", host.name(host.sconscript.path)
    yield own_files.write(
        root, site / "SConstruct.models", own_files.template("sconstruct", arch=repr(arch), sconscript=repr(place))
    )
    if host.check_script.exists():
        listed = Source(host.check_script).literal("MODEL_NAMES")
        names = list(listed) if listed and isinstance(listed, list | tuple) else host.built_names() or host.onnx_names()
        text = own_files.template("script", depth=len(host.modeld.relative_to(root).parts) - 1, names=names)
        yield own_files.write(root, host.check_script, text, own_files.SHEBANG)


def _git_lines(host: Host, proposal: Proposal) -> dict[Path, list[str]]:
    """Those that are not there yet. openpilot takes a tree with no .gitattributes at its root for a release."""
    wanted = {
        host.root / ".gitignore": git_setup.ignore_lines(
            host.name(proposal.committed), own_files.is_vendored(host.root)
        ),
        host.models / ".gitattributes": git_setup.ATTRIBUTES,
    }
    return {path: lacking for path, lines in wanted.items() if (lacking := git_setup.lacking(path, lines))}


def _preview(host: Host, flags: str | None) -> Iterator[str]:
    """The SConscript is all that goes to the standard output."""
    try:
        proposal = sconscript.propose(host, flags)
    except UsageError as error:
        yield f"no SConscript to propose: {error}"
        return
    print(proposal.text, end="", flush=True)
    for path, lines in _git_lines(host, proposal).items():
        yield "\n    ".join([f"for the end of {host.name(path)}:", *lines])
    yield from _gaps(proposal)
    yield "next: prebuilt init --write installs all this"


def _install(host: Host, proposal: Proposal) -> Iterator[str]:
    old = host.sconscript
    if old.text == proposal.text:
        yield f"{host.name(old.path)} is up to date"
    else:
        kept = ""
        if old.exists:
            copies = (old.path.with_name(f"SConscript.old{number or ''}") for number in itertools.count())
            shutil.copy(old.path, copy := next(path for path in copies if not path.exists()))
            durable.flush(copy)
            kept = f"; the old one is {copy.name}"
        durable.replace(old.path, proposal.text.encode())
        yield f"wrote {host.name(old.path)}{kept}"
    for path, lines in _git_lines(host, proposal).items():
        git_setup.append(path, lines)
        yield f"added {len(lines)} lines to {host.name(path)}"


def _merge_driver(host: Host) -> Iterator[str]:
    places = (host.models / ".gitattributes", host.root / ".gitattributes")
    if any(not git_setup.lacking(path, git_setup.ATTRIBUTES[:1]) for path in places):
        yield git_setup.set_merge_driver(host.root, own_files.is_vendored(host.root))


def _gaps(proposal: Proposal) -> list[str]:
    return [f"not covered: {gap}" for gap in proposal.gaps]
