"""A PrebuiltCommand's action as recipe text: the same on every machine."""

import os
import re
import sys

from SCons.Subst import SUBST_CMD

from prebuilt.protocol import HOME, ROOT, STAGE
from prebuilt.tool import nodes
from prebuilt.tool.scons import Environment, Node

_END_OF_NAME = r"(?![\w.-])"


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
    targets = [nodes.inside(staged, name) for name in outputs]
    lines = []
    for words in env.subst_list(portable(env, line), SUBST_CMD, targets, sources):
        quoted = []
        for word in words:
            text = portable(env, str(word))
            is_path = word.is_literal() or " " in text or "\t" in text
            quoted.append(shlex.quote(text) if is_path else text)
        lines.append(" ".join(quoted))
    return " && ".join(filter(None, lines))


def with_outputs_staged(env: Environment, command: str, folders: set[str], outputs: list[str]) -> str:
    """Redirect to the stage each output that the command names only by a path in one of `folders`."""
    places = {portable(env, path) for path in folders}
    for name in outputs:
        for place in () if names_staged(command, name) else places:
            command = re.sub(rf"(?<![\w./-]){re.escape(place)}(?=/{re.escape(name)}{_END_OF_NAME})", STAGE, command)
    return command


def names_staged(command: str, output: str) -> bool:
    return bool(re.search(f"{STAGE}/{re.escape(output)}{_END_OF_NAME}", command))
