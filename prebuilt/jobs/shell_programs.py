"""The few programs whose reads we know. Any other gets a notice, so these lists need not be complete."""

import os
import re
from collections.abc import Sequence

READ_NOTHING = ("echo", "printf", "set", "true", "false", ":", "dirname", "basename", "chmod", "exit", "shift", "wait")
# They do read, but counting a whole folder that they name is too much.
READ_NO_ARGUMENT = ("git", "realpath", "readlink")
TESTS = ("test", "[", "[[")
WRITE_ALL = ("tee", "rm", "rmdir", "mkdir")
WRITE_LAST = ("cp", "mv", "ln", "install")
_PLAIN_WRAPPERS = ("env", "taskset", "nice", "ionice", "chrt", "time", "timeout", "nohup", "stdbuf")
WRAPPERS = (*_PLAIN_WRAPPERS, "xargs", "flock", "uv")
# These read just what their arguments name, unless they are given one of the options.
_FOLLOWED = {
    **dict.fromkeys((*TESTS, *WRITE_ALL, "cat", "cmp", "cut", "head", "tail", "tr", "uniq", "sleep", "touch"), ""),
    **dict.fromkeys(("cp", "mv"), r"-\w*t|--t"),
    **dict.fromkeys(("md5sum", "sha256sum"), r"-\w*c|--c"),
    "gzip": r"-\w*[dlt]|--[dltu]",
    "sort": r"-\w*o|--(fi|o|co)",
    "wc": "--f",
}


def is_followed(words: Sequence[str]) -> bool:
    options = _FOLLOWED.get(os.path.basename(words[0]))
    return options is not None and not (options and any(re.match(options, word) for word in words[1:]))


def only_start_a_program(words: Sequence[str]) -> bool:
    """Whether these words before a program's name change neither its folder nor its arguments."""
    harmless = re.compile(r"-[icnuop]?\w?|--cpu-list|-?\d[\w,.:-]*|\w+=.*", re.DOTALL)
    return all(
        os.path.basename(word) in _PLAIN_WRAPPERS or (harmless.fullmatch(word) and word not in ("-C", "-S"))
        for word in words
    )
