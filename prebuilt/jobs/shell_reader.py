"""Reports the files that shell text, or a native program's arguments, can lead to.

Neither can be watched as Python can. So this reads them, and errs towards counting a file.
"""

import glob
import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence

from prebuilt.inputs.observed import is_litter
from prebuilt.install import events
from prebuilt.install.events import PYTHON, Kind

_SHELL = re.compile(r"(.*/)?(ba|da|z|k|a)?sh")
_TOKEN = re.compile(
    r"""(?P<comment>\#.*) | (?P<redirection>\d*(<<?-?|>>?|&>)[&|]?) | (?P<separator>[;&|()\n])
    | (?P<word>([^\s;&|()<>'"\\]|\\.|'[^']*'|"([^"\\]|\\[\s\S])*")+)""",
    re.VERBOSE,
)
_SUBSTITUTION = re.compile(r"\$\(([^()]*)\)|`([^`]*)`")
_UNKNOWN = "\x01"  # stands for text that only the running shell knows
_EXPANSION = re.compile(
    rf"\$\{{(\w+)\}}|\$(\w+)|\$\{{\w+:?[-=]([^}}]*)\}}|\$\{{[^}}]*\}}|\$[@*]|{_UNKNOWN}(\d+){_UNKNOWN}"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_LOOKS_LIKE_A_FILE = re.compile(r"[\w./][\w./+=-]*(\.[A-Za-z]\w*|/\w+)")
_KEYWORDS = ("if", "then", "elif", "else", "do", "while", "until", "!", "{", "exec", "export", "local", "readonly")
_READ_NOTHING = ("echo", "printf", "set", "true", ":", "dirname", "basename", "realpath", "readlink", "chmod", "git")
_WRAPPERS = ("env", "taskset", "nice", "ionice", "chrt", "time", "timeout", "nohup", "stdbuf", "xargs", "flock", "uv")
_TESTS = ("test", "[", "[[")
_WRITE_ALL = ("tee", "rm", "rmdir", "mkdir")
_WRITE_LAST = ("cp", "mv", "ln", "install")
_MOST_VALUES = 256


class Reader:
    def __init__(self, root: str, variables: Mapping[str, str], report: Callable[..., None]) -> None:
        self.root, self.report = root, report
        self.variables = {name: [value] for name, value in variables.items()}
        self.words: set[str] = set()  # any of which may be a program
        self.pythons: list[list[str]] = []  # started in a way that may lose our hooks
        self._scripts: set[str] = set()
        self._substitutions: list[str] = []
        self._moved_path = False
        self._home = root  # the folder of the script that is being read

    def text(self, text: str, folder: str, script: str = "") -> None:
        """`folder` is where it starts, and `script` the file that holds it, if any."""
        text, count = text.replace("\\\n", ""), 1
        while count:
            text, count = _SUBSTITUTION.subn(self._set_aside, text)
        self._home = os.path.dirname(script) or folder
        outer: list[str] = []
        words: list[str] = []
        redirection = ""
        for token in _TOKEN.finditer(text + "\n"):
            if token["word"]:
                values = self._expand("".join(shlex.split(token["word"])), folder, script)
                if redirection:
                    self._redirect(redirection, values, folder)
                else:
                    words += values
            redirection = token["redirection"] or ""
            if token["separator"]:
                folder, words = self._command(words, folder), []
            if token["separator"] == "(":
                outer.append(folder)
            if token["separator"] == ")" and outer:
                folder = outer.pop()

    def _set_aside(self, substitution: re.Match[str]) -> str:
        self._substitutions.append(substitution[1] or substitution[2] or "")
        return f"{_UNKNOWN}{len(self._substitutions) - 1}{_UNKNOWN}"

    def _expand(self, word: str, folder: str, script: str) -> list[str]:
        """Each value that the word may take."""
        pieces, end = [], 0
        for expansion in _EXPANSION.finditer(word):
            pieces += [[word[end : expansion.start()]], self._values(expansion, folder, script)]
            end = expansion.end()
        values = itertools.islice(itertools.product(*pieces, [word[end:]]), _MOST_VALUES)
        return ["".join(value) for value in values]

    def _values(self, expansion: re.Match[str], folder: str, script: str) -> list[str]:
        name, default, number = expansion[1] or expansion[2], expansion[3], expansion[4]
        if number:
            self.text(self._substitutions[int(number)], folder, script)
        if name == "PWD":
            return [folder]
        if name and name not in self.variables:
            self.report(Kind.UNSET, name)
        return self.variables.get(name or "", [default or _UNKNOWN])

    def _redirect(self, operator: str, targets: list[str], folder: str) -> None:
        for path in (path for target in targets for path in self._paths(target, folder)):
            if operator.endswith("<") and "<<" not in operator:
                self._file(path, missing=Kind.MISSED)
            elif operator.endswith((">", ">|")) and not (">>" in operator and os.path.exists(path)):
                self._note(Kind.WROTE, path)

    def _command(self, words: list[str], folder: str) -> str:
        """Returns the working folder after it."""
        assigned: dict[str, list[str]] = {}
        while words and (words[0] in _KEYWORDS or _ASSIGNMENT.fullmatch(words[0])):
            if assignment := _ASSIGNMENT.fullmatch(words.pop(0)):
                assigned.setdefault(assignment[1], []).append(assignment[2])
        if words[:1] == ["for"] and words[2:3] == ["in"]:
            assigned, words = {words[1]: words[3:]}, []
        self.variables |= assigned
        self._moved_path |= "PATH" in assigned
        for path in (path for values in assigned.values() for value in values for path in self._paths(value, folder)):
            self._file(path)
        if words[:1] not in (["cd"], ["pushd"]):
            self.program(words, folder, is_certain=False)
            return folder
        target = next(self._paths(words[-1].replace(_UNKNOWN, self._home), folder), folder)
        self._note(Kind.FOUND if os.path.isdir(target) else Kind.SOUGHT, target)
        return target

    def program(self, words: Sequence[str], folder: str, is_certain: bool = True) -> None:
        """`is_certain` is false for words from text, which may lie in a branch that is not taken."""
        if not words or (name := os.path.basename(words[0])) in _READ_NOTHING:
            return
        self.words.update(word for word in words if re.fullmatch(r"[\w.+-]+", word) and not PYTHON.fullmatch(word))
        operands = [word for word in words[1:] if not word.startswith("-")]
        written = operands if name in _WRITE_ALL else [b for a, b in itertools.pairwise(words) if a == "-o"]
        if name in _WRITE_LAST:
            written = operands[-1:]
        for path in (path for word in written for path in self._paths(word, folder)):
            if not os.path.isdir(path):
                self._note(Kind.WROTE, path)
        is_native = not self._interpreter(words, folder, is_certain) and name not in _TESTS
        for word in (word for word in words[os.sep not in words[0] :] if word not in written):
            counts_absent = name in _TESTS or (is_native and _LOOKS_LIKE_A_FILE.fullmatch(word))
            missing = Kind.MISSED if counts_absent and word in operands and word[:1] not in "]=!" else Kind.SOUGHT
            for value in {word, word.partition("=")[2], word[2:] if word.startswith("-") else word}:
                for path in self._paths(value, folder):
                    if is_native and os.path.isdir(path):
                        self._folder(path)
                    else:
                        self._file(path, missing)

    def _interpreter(self, words: Sequence[str], folder: str, is_certain: bool) -> bool:
        """Follows a shell into its script. True where the words run one or a Python, which speak for themselves."""
        for index, word in enumerate(words if os.path.basename(words[0]) in _WRAPPERS else words[:1]):
            rest, before = list(words[index + 1 :]), words[:index]
            script = next((each for each in rest if not each.startswith("-")), "")
            if PYTHON.fullmatch(word):
                moved = self._moved_path or any(each in ("-i", "-") or each.startswith("PATH=") for each in before)
                if is_certain or moved or word not in ("python", "python3") or re.match(r"-\w*S", "".join(rest[:2])):
                    self.pythons.append([word, *rest])
                return True
            if _SHELL.fullmatch(word) and any(re.fullmatch(r"-\w*c", each) for each in rest[:2]):
                self.text(script, folder)
                return True
            if _SHELL.fullmatch(word) or (index == 0 and word in (".", "source")):
                for path in self._paths(script, folder):
                    self._script(path, folder)
                return True
        return os.sep in words[0] and any(
            self._executable(path, words, folder) for path in self._paths(words[0], folder)
        )

    def _executable(self, path: str, words: Sequence[str], folder: str) -> bool:
        if not events.name_under(self.root, path) or not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            line = file.readline(256)
        if b"\0" in line:
            return False
        interpreter = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else ["sh"]
        return self._interpreter([*interpreter, *words], folder, is_certain=False)

    def _script(self, path: str, folder: str) -> None:
        if path not in self._scripts and events.name_under(self.root, path) and os.path.isfile(path):
            self._scripts.add(path)
            home = self._home
            with open(path, "rb") as file:
                self.text(os.fsdecode(file.read(1 << 20)).replace("\0", ""), folder, path)
            self._home = home

    def _paths(self, word: str, folder: str) -> Iterator[str]:
        """What is unknown may be any name; at the start it is a folder, most often that of the script."""
        if not word.strip(_UNKNOWN) or "\0" in word or len(word) > 1024:
            return
        if word.startswith(_UNKNOWN + os.sep):
            starts = dict.fromkeys([self._home, folder])
            yield from (path for start in starts for path in self._paths(word[2:], start) if os.path.exists(path))
            return
        found = [os.sep if os.path.isabs(word) else folder]
        for part in filter(None, word.replace(_UNKNOWN, "*").split(os.sep)):
            found = [path for parent in found for path in self._matches(parent, part)]
        yield from found

    def _matches(self, folder: str, part: str) -> list[str]:
        path = os.path.join(folder, part)
        if glob.escape(part) == part or os.path.lexists(path):
            return [path]
        if not os.path.isdir(folder) or not (name := events.name_under(self.root, folder)):
            self._note(Kind.SOUGHT, folder)
            return []
        self.report(Kind.LISTED, name, part, *sorted(os.listdir(folder)))
        return [os.path.join(folder, each) for each in glob.glob(part, root_dir=folder)]

    def _file(self, path: str, missing: Kind = Kind.SOUGHT) -> None:
        if os.path.isfile(path):
            self._note(Kind.NAMED, path, events.stamp(os.stat(path)))
        else:
            self._note(Kind.FOUND if os.path.isdir(path) else missing, path)

    def _folder(self, path: str) -> None:
        for folder, inner, names in os.walk(path):
            if not (name := events.name_under(self.root, folder)) or is_litter(name) or "pyvenv.cfg" in names:
                inner.clear()
                continue
            self.report(Kind.LISTED, name, "*", *sorted(inner + names))
            for each in names:
                self._file(os.path.join(folder, each))

    def _note(self, kind: Kind, path: str, *more: str) -> None:
        if name := events.name_under(self.root, path):
            self.report(kind, name, *more)
