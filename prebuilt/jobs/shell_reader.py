"""Reports the files that shell text, or a native program's arguments, can lead to.

Neither can be watched as Python can. So this reads them, and errs towards counting a file. Whatever it cannot follow
to the end it reports as unseen: that, and not a better reader, is the answer to a new construct.
"""

import glob
import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence

from prebuilt.inputs import globs
from prebuilt.inputs.observed import is_litter
from prebuilt.install import events
from prebuilt.install.events import PYTHON, Kind
from prebuilt.jobs import shell_programs as programs
from prebuilt.jobs import shell_text
from prebuilt.jobs.shell_text import SET_ASIDE, UNKNOWN
from prebuilt.records.observed import EXPANSION, SYNTAX

_SHELL = re.compile(r"(.*/)?(ba|da|z|k|a)?sh")
_EXPANSION = re.compile(rf"\$\{{(\w+)\}}|\$(\w+)|\$\{{\w+:?[-=]([^}}]*)\}}|\$\{{[^}}]*\}}|\$[@*#?!$]|{SET_ASIDE}")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_LOOKS_LIKE_A_FILE = re.compile(r"[\w./][\w./+=-]*(\.[A-Za-z]\w*|/\w+)")
_BRANCHES = ("if", "then", "elif", "else", "fi", "do", "done", "while", "until", "!", "{", "}")
_KEYWORDS = (*_BRANCHES, "exec", "export", "local", "readonly")
_MOST_VALUES, _LONGEST_SCRIPT = 256, 1 << 20


class Reader:
    def __init__(self, root: str, variables: Mapping[str, str], report: Callable[..., None]) -> None:
        self.root, self.report = root, report
        self.variables = {name: [value] for name, value in variables.items()}
        self.words: set[str] = set()  # any of which may be a program
        self.pythons: list[list[str]] = []  # started in a way that may lose our hooks
        self._scripts: list[str] = []  # that are being read
        self._substitutions: list[str] = []
        self._expanded: set[str] = set()  # the variables that have been used
        self._moved_path = False
        self._home = root  # the folder of the script that is being read

    def text(self, text: str, folder: str, script: str = "") -> str:
        """`folder` is where it starts, and `script` the file that holds it, if any. Returns where it ends."""
        parsed = shell_text.Text(text, self._substitutions)
        if not parsed.is_sure:
            self._unseen(SYNTAX)
        self._home = os.path.dirname(script) or folder
        outer: list[str] = []
        words: list[str] = []
        redirection, start = "", 0
        for number, token in enumerate(parsed.tokens):
            if token["word"]:
                values = self._word(token["word"], folder, script)
                if redirection:
                    self._redirect(redirection, values, folder)
                    values = []
                elif len(values) > 1 and all(word in _KEYWORDS or _ASSIGNMENT.fullmatch(word) for word in words):
                    self._require_known(UNKNOWN * (not _ASSIGNMENT.fullmatch(values[0])))  # one of several programs
                words += values
            redirection = token["redirection"] or ""
            if token["separator"]:
                before, folder = folder, self._command(words, folder)
                if folder != before and not _is_sure_to_hold(parsed.tokens, start, number):
                    self._unseen("cd")
                words, start = [], number + 1
            if token["separator"] == "(":
                outer.append(folder)
            if token["separator"] == ")" and outer:
                folder = outer.pop()
        return folder

    def _unseen(self, what: str) -> None:
        self.report(Kind.UNSEEN, what if what.isprintable() and what else EXPANSION)

    def _require_known(self, *words: str) -> None:
        if any(UNKNOWN in word for word in words):
            self._unseen(EXPANSION)

    def _word(self, written: str, folder: str, script: str) -> list[str]:
        values = self._expand("".join(shlex.split(written)), folder, script)
        if shell_text.is_pattern(written):  # whichever program gets the names
            self._require_known(*values)
            for value in values:
                list(self._paths(value, folder))
        return [*values, UNKNOWN] if shell_text.has_other_expansion(written) else values

    def _expand(self, word: str, folder: str, script: str) -> list[str]:
        """Each value that the word may take."""
        pieces, end = [], 0
        for expansion in _EXPANSION.finditer(word):
            pieces += [[word[end : expansion.start()]], self._values(expansion, folder, script)]
            end = expansion.end()
        values = list(map("".join, itertools.islice(itertools.product(*pieces, [word[end:]]), _MOST_VALUES)))
        return values if len(values) < _MOST_VALUES else [*values, UNKNOWN]

    def _values(self, expansion: re.Match[str], folder: str, script: str) -> list[str]:
        name, default, number = expansion[1] or expansion[2], expansion[3], expansion[4]
        if number:
            self.text(self._substitutions[int(number)], folder, script)
        if name == "PWD":
            return [folder]
        if not name:
            return [default, UNKNOWN] if default else [UNKNOWN]
        if name not in self.variables:
            self.report(Kind.UNSET, name)
        self._expanded.add(name)
        values = self.variables.get(name, [UNKNOWN])
        may_be_split = any(len(value.split()) > 1 for value in values) and not name.endswith("PATH")
        return [*values, UNKNOWN] if may_be_split else values

    def _redirect(self, operator: str, targets: list[str], folder: str) -> None:
        reads = operator.endswith("<") and "<<" not in operator
        if reads:
            self._require_known(*targets)
        for path in (path for target in targets for path in self._paths(target, folder)):
            if reads:
                self._file(path, missing=Kind.MISSED)
            elif operator.endswith((">", ">|")) and not (">>" in operator and os.path.exists(path)):
                self._note(Kind.WROTE, path)

    def _command(self, words: list[str], folder: str) -> str:
        """Returns the working folder after it."""
        assigned: dict[str, list[str]] = {}
        while words and (words[0] in _KEYWORDS or _ASSIGNMENT.fullmatch(words[0])):
            if assignment := _ASSIGNMENT.fullmatch(words.pop(0)):
                assigned.setdefault(assignment[1], []).append(assignment[2])
        if words[:1] == ["for"]:
            assigned, words = {"".join(words[1:2]): words[3:] or [UNKNOWN]}, []
        for name, values in assigned.items():
            self._assign(name, values, folder)
        if words[:1] not in (["cd"], ["pushd"]):
            self.program(words, folder, is_certain=False)
            return folder
        target = next(self._paths(words[-1].replace(UNKNOWN, self._home), folder), folder)
        self._note(Kind.FOUND if os.path.isdir(target) else Kind.SOUGHT, target)
        if words[0] != "cd" or len(words) != 2 or re.search(f"[{UNKNOWN}*?[]", words[1]) or not os.path.isdir(target):
            self._unseen("cd")
        return target

    def _assign(self, name: str, values: list[str], folder: str) -> None:
        """Add values to a variable.

        The earlier ones stay, since this assignment may be in a branch that is not taken.
        """
        earlier = self.variables.get(name, [])
        if name == "IFS" or (name in self._expanded and not name.endswith("PATH") and set(values) - set(earlier)):
            self._unseen(EXPANSION)  # in a loop, an earlier line would see the new value too
        self.variables[name] = list(dict.fromkeys([*values, *earlier]))
        self._moved_path |= name == "PATH"
        for path in (path for value in values for path in self._paths(value, folder)):
            self._file(path)

    def program(self, words: Sequence[str], folder: str, is_certain: bool = True) -> None:
        """`is_certain` is false for words from text, which may lie in a branch that is not taken."""
        if not words:
            return
        name = os.path.basename(words[0])
        is_trees = os.sep in words[0] and events.name_under(self.root, os.path.join(folder, words[0]))
        if name in (*programs.READ_NOTHING, *programs.READ_NO_ARGUMENT) and not is_trees:
            if name in programs.READ_NO_ARGUMENT:
                self._unseen(name)
            return
        self.words.update(word for word in words if re.fullmatch(r"[\w.+-]+", word) and not PYTHON.fullmatch(word))
        operands = [word for word in words[1:] if not word.startswith("-")]
        written = operands if name in programs.WRITE_ALL else [b for a, b in itertools.pairwise(words) if a == "-o"]
        if name in programs.WRITE_LAST:
            written = operands[-1:]
        for path in (path for word in written for path in self._paths(word, folder)):
            if not os.path.isdir(path):
                self._note(Kind.WROTE, path)
        read = [word for word in words[os.sep not in words[0] :] if word not in written]
        is_native = not self._interpreter(words, folder, is_certain)
        if is_native and (is_trees or self._moved_path or not programs.is_followed(words)):
            self._unseen(name)
        elif is_native:  # an unknown word may expand to several, and only the last is written
            self._require_known(*(operands if name in programs.WRITE_LAST and len(operands) < 2 else read))
        is_native &= name not in programs.TESTS
        for word in read:
            counts_absent = name in programs.TESTS or (is_native and _LOOKS_LIKE_A_FILE.fullmatch(word))
            missing = Kind.MISSED if counts_absent and word in operands and word[:1] not in "]=!" else Kind.SOUGHT
            for value in {word, word.partition("=")[2], word[2:] if word.startswith("-") else word}:
                for path in self._paths(value, folder):
                    if is_native and os.path.isdir(path):
                        self._folder(path, name)
                    else:
                        self._file(path, missing)

    def _interpreter(self, words: Sequence[str], folder: str, is_certain: bool) -> bool:
        """Follow a shell into its script.

        Returns True if the words run a shell or a Python, whose reads are found separately.
        """
        first = os.path.basename(words[0])
        for index, word in enumerate(words if first in programs.WRAPPERS else words[:1]):
            rest, before = list(words[index + 1 :]), words[:index]
            if PYTHON.fullmatch(word):
                moved = self._moved_path or any(each in ("-i", "-") or each.startswith("PATH=") for each in before)
                if is_certain or moved or word not in ("python", "python3") or re.match(r"-\w*S", "".join(rest[:2])):
                    self._may_lose_hooks([word, *rest])
            elif _SHELL.fullmatch(word) or (index == 0 and word in (".", "source")):
                for each in filter(None, map(_ASSIGNMENT.fullmatch, before)):
                    self._assign(each[1], [each[2]], folder)
                self._shell(os.path.basename(word), rest, folder)
            else:
                continue
            if not programs.only_start_a_program(before):
                self._unseen(first)
            return True
        if os.sep not in words[0]:
            return False
        self._require_known(words[0])
        return any(self._executable(path, words, folder) for path in self._paths(words[0], folder))

    def _may_lose_hooks(self, words: list[str]) -> None:
        """Note a Python that may start without our hooks.

        We check afterwards, by its script's name, whether it had them.
        """
        self.pythons.append(words)
        if all(word.startswith("-") for word in words[1:]) and (os.sep in words[0] or "S" in "".join(words[1:])):
            self._unseen(os.path.basename(words[0]))

    def _shell(self, name: str, arguments: list[str], folder: str) -> None:
        script = next((each for each in arguments if not each.startswith("-")), "")
        options = arguments[: arguments.index(script)] if script else arguments
        self._require_known(script)
        if any(re.fullmatch(r"-\w*c\w*", each) for each in options):
            self.text(script, folder)
            return
        ends = [self._script(path, folder) for path in self._paths(script, folder)]
        if not ends or None in ends or any(re.fullmatch(r"-\w*[sil]\w*", each) for each in options):
            self._unseen(name.replace(".", "source"))
        elif name in (".", "source") and set(ends) != {folder}:
            self._unseen("cd")

    def _executable(self, path: str, words: Sequence[str], folder: str) -> bool:
        if not events.name_under(self.root, path) or not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            line = file.readline(256)
        if b"\0" in line:
            return False
        interpreter = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else ["sh"]
        return self._interpreter([*interpreter, *words], folder, is_certain=False)

    def _script(self, path: str, folder: str) -> str | None:
        """Read a shell script, and return its final working folder. None if it cannot be read."""
        if path in self._scripts or not events.name_under(self.root, path) or not os.path.isfile(path):
            return None
        self._scripts.append(path)
        home = self._home
        with open(path, "rb") as file:
            end = self.text(os.fsdecode(file.read(_LONGEST_SCRIPT)).replace("\0", ""), folder, path)
        self._home = home
        self._scripts.pop()
        return end if os.path.getsize(path) <= _LONGEST_SCRIPT else None

    def _paths(self, word: str, folder: str) -> Iterator[str]:
        """The paths that a word may mean.

        An unknown part may be any name; a leading one is tried as the script's or working folder.
        """
        if not word.strip(UNKNOWN) or "\0" in word or len(word) > 1024:
            return
        if word.startswith(UNKNOWN + os.sep):
            starts = dict.fromkeys([self._home, folder])
            yield from (path for start in starts for path in self._paths(word[2:], start) if os.path.exists(path))
            return
        path, parts = os.sep if os.path.isabs(word) else folder, word.replace(UNKNOWN, "*").split(os.sep)
        while parts and (glob.escape(parts[0]) == parts[0] or os.path.lexists(os.path.join(path, parts[0]))):
            path = os.path.join(path, part) if (part := parts.pop(0)) else path
        yield from self._matches(path, shell_text.for_python(os.sep.join(parts))) if parts else [path]

    def _matches(self, folder: str, pattern: str) -> list[str]:
        if not (name := events.name_under(self.root, folder)):
            return []
        if not os.path.isdir(folder):
            self._note(Kind.SOUGHT, folder)
        if globs.is_recordable(name, recorded := pattern.rstrip(os.sep)):
            self.report(Kind.LISTED, name, recorded, *sorted(globs.names(folder, recorded)))
        else:
            self._unseen(EXPANSION)
        return [os.path.join(folder, each) for each in glob.glob(pattern, root_dir=folder)]

    def _file(self, path: str, missing: Kind = Kind.SOUGHT) -> None:
        if os.path.isfile(path):
            self._note(Kind.NAMED, path, *events.state(os.stat(path)))
        else:
            self._note(Kind.FOUND if os.path.isdir(path) else missing, path)

    def _folder(self, path: str, program: str) -> None:
        for folder, inner, names in os.walk(path):
            if not (name := events.name_under(self.root, folder)) or is_litter(name) or "pyvenv.cfg" in names:
                inner.clear()
                continue
            self.report(Kind.LISTED, name, "*", *sorted(inner + names))
            for each in names:
                self._file(os.path.join(folder, each))
            if any(os.path.islink(os.path.join(folder, each)) for each in inner):
                self._unseen(program)

    def _note(self, kind: Kind, path: str, *more: str) -> None:
        if name := events.name_under(self.root, path):
            self.report(kind, name, *more)


def _is_sure_to_hold(tokens: list[re.Match[str]], start: int, end: int) -> bool:
    """Whether the `cd` between these two tokens has run, in this shell, whenever a later command does."""
    earlier, later = [token[0] for token in tokens[: start + 1]], [token[0] for token in tokens[end:]]
    before = earlier[-2] if start else ";"
    if any(word in _BRANCHES for word in earlier) or before in ("|", "||") or later[0] in ("|", "&"):
        return False
    scope = list(itertools.takewhile(")".__ne__, later[:-1]))
    return "&" not in scope and (before != "&&" or {";", "\n", "||"}.isdisjoint(scope))
