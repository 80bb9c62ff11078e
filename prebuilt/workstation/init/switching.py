"""What init adds to a tree. It goes in files of our own, so that a merge from upstream cannot conflict with it."""

import json
import re
from collections.abc import Iterator

from prebuilt.errors import UsageError
from prebuilt.install import git_files
from prebuilt.records import check_file, flags
from prebuilt.storage import documents, durable, git
from prebuilt.tool.takeover import finding, settings
from prebuilt.workstation.init import own_files
from prebuilt.workstation.init.host import Host, checked_models

# By their paths in site_scons/, with their templates.
SITE_INIT, ALONE, TOOL = "site_init.py", "SConstruct.models", "site_tools/prebuilt_models.py"
FOR_VENDORED = {".gitignore": "gitignore", ".gitattributes": "gitattributes", "prebuilt/.ruff.toml": "ruff"}
MERGE_DRIVER = "merge.prebuilt"
HOOK = "from prebuilt.tool.takeover import hook"
_FLAGS_LINE = re.compile(r"""^flags\s*=\s*("(\\.|[^"\\\n])*"|'[^'\n]*')""", re.MULTILINE)


def is_switched(host: Host) -> bool:
    return HOOK in finding.text_of(host.site / SITE_INIT)


def require_room(host: Host) -> None:
    if (host.site / SITE_INIT).exists() and not is_switched(host):
        raise UsageError(
            f"site_scons/{SITE_INIT} is yours, and init edits no file of yours",
            f"add the line `{HOOK}; hook.install()` to it, and run init again",
        )


def vendor(host: Host) -> Iterator[str]:
    yield own_files.vendor(host.root)
    for name, template in FOR_VENDORED.items():
        yield own_files.write(host.root, host.site / name, own_files.template(template))


def write_helpers(host: Host) -> Iterator[str]:
    """Write the helper files, none of which changes what a plain scons does."""
    yield own_files.write(host.root, host.site / TOOL, own_files.template("tool"))
    # Keep the one that an earlier init wrote for its own rules.
    if not (host.rewritten and (host.site / ALONE).exists()):
        yield own_files.write(host.root, host.site / ALONE, own_files.template("sconstruct"))
    if script := host.check_script:
        depth = len(script.relative_to(host.root).parts) - 2
        text = own_files.template("script", depth=depth, names=checked_models(script))
        yield own_files.write(host.root, script, text, own_files.SHEBANG)


def switch(host: Host, added_flags: str | None) -> Iterator[str]:
    path = host.root / settings.PATH
    before = documents.decode(path.read_bytes(), path) if path.exists() else ""
    text = before if path.exists() else own_files.template("settings")
    if added_flags is not None:
        text = with_flags(text, flags.spell(flags.parse(added_flags)))
    if text != before:
        durable.replace(path, text.encode())
        yield f"wrote {settings.PATH}, which is yours to edit"
    if added_flags:
        yield f"the device's builds now get the flags {added_flags}"
    if not is_switched(host) or own_files.is_as_written(host.site / SITE_INIT):
        yield own_files.write(host.root, host.site / SITE_INIT, own_files.template("site_init"))
    if host.check_script and (models := host.check_script.with_name("models")).is_dir():
        yield own_files.write(host.root, models / ".gitattributes", git_files.TEXTS[".gitattributes"])
        kept = (output for record in check_file.in_folder(models).records() for output in record.outputs)
        if not (models / ".gitignore").exists():  # everything else in that folder is built for this machine only
            lines = (f"!/{name}*\n" for name in (check_file.NAME, *kept))
            yield own_files.write(host.root, models / ".gitignore", "".join(lines))


def with_flags(text: str, spelled: str) -> str:
    """The settings, with their shared `flags` replaced."""
    line, tables = f"flags = {json.dumps(spelled)}", re.search(r"^\[", text, re.MULTILINE)
    end = tables.start() if tables else len(text)
    shared, count = _FLAGS_LINE.subn(lambda _: line, text[:end], count=1)
    return shared + text[end:] if count else f"{line}\n{text}"


def add_to_rewritten(host: Host, added_flags: str) -> Iterator[str]:
    """Add flags to the DEVICE_FLAGS line of each SConscript that an earlier init wrote."""
    for path in host.rewritten:
        text = path.read_bytes().decode(errors="surrogateescape")
        if not (found := re.search(r"^DEVICE_FLAGS = '(.*)'", text, re.MULTILINE)):
            raise UsageError(f"{host.name(path)} has no plain DEVICE_FLAGS", "add the flags to its rules yourself")
        line = f"DEVICE_FLAGS = {flags.spell(flags.parse(found[1]) | flags.parse(added_flags))!r}"
        durable.replace(path, text.replace(found[0], line, 1).encode(errors="surrogateescape"))
        yield f"{host.name(path)} now has {line}"


def set_merge_driver(host: Host) -> str:
    """Set the merge driver in git's config, which is separate in each clone. Returns what to tell the user."""
    program = "PYTHONPATH=site_scons python3 -m prebuilt" if own_files.is_vendored(host.root) else "prebuilt"
    if not (host.root / ".git").exists():
        return "this is not the top of a git checkout, so the merge driver is not set; in a clone, run prebuilt init"
    git.output(host.root, "config", f"{MERGE_DRIVER}.driver", f"{program} merge %O %A %B")
    return "set this clone's merge driver; in each other clone, run prebuilt init once"
