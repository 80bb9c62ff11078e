"""A PrebuiltCommand's action as recipe text: the same on every machine."""

import os
import re
import sys

from SCons.Subst import SUBST_CMD

from prebuilt.errors import UsageError
from prebuilt.protocol import HOME, ROOT, STAGE
from prebuilt.records import flags
from prebuilt.tool.scons import Argument, Environment, Node

_ASSIGNMENT = r"""\s*([A-Z_][A-Z0-9_]*)=((?:[^\s"']|"[^"]*"|'[^']*')*)\s+(?=[^\s&;|])"""


def lift_flags(env: Environment, action: Argument) -> tuple[flags.Flags, str]:
    """openpilot's SConscripts write flags before the command. They are flags like any other."""
    lines = [action] if isinstance(action, str) else action
    if not lines or not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
        raise UsageError("PrebuiltCommand takes a command line, or a list of them", "put Python code in a script")
    line = lines[0] if len(lines) == 1 else " && ".join(f"( {line} )" for line in lines)
    assigned: flags.Flags = {}
    while match := re.match(_ASSIGNMENT, line):
        if match[1] != "HOME":  # the child has that already
            assigned |= flags.parse(env.subst(match[0]))
        line = line[match.end() :]
    return assigned, line


def portable(env: Environment, text: str) -> str:
    top = env.Dir("#").abspath
    # The interpreter's folder is first on a child's PATH.
    places = {
        sys.executable: "python3",
        top: ROOT,
        os.path.realpath(top): ROOT,
        os.path.expanduser("~"): HOME,
    }
    for path in sorted(places, key=len, reverse=True):
        if path != os.sep:
            text = re.sub(rf"(?<![\w./-]){re.escape(path)}(?![\w.-])", places[path], text)
    return text.replace(f"/{STAGE}", STAGE)


def expand(env: Environment, line: str, outputs: list[str], sources: list[Node]) -> str:
    """Substitute as env.Command would, with targets in a folder that becomes the stage."""
    import shlex

    staged = env.fs.Dir(f"/{STAGE}")
    targets = [staged.File(name) for name in outputs]
    lines = []
    for words in env.subst_list(portable(env, line), SUBST_CMD, targets, sources):
        quoted = []
        for word in words:
            text = portable(env, str(word))
            is_path = word.is_literal() or " " in text or "\t" in text
            quoted.append(shlex.quote(text) if is_path else text)
        lines.append(" ".join(quoted))
    return " && ".join(filter(None, lines))
