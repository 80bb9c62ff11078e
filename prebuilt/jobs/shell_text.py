"""Splits shell text into tokens, and notes where the split may be wrong."""

import itertools
import re

UNKNOWN = "\x01"  # stands for text that only the running shell knows
SET_ASIDE = rf"{UNKNOWN}(\d+){UNKNOWN}"  # a substitution, by its number
_TOKEN = re.compile(
    r"""(?P<comment>\#.*) | (?P<redirection>\d*(<<<|<<?-?|>>?|&>)[&|]?) | (?P<separator>&&|\|\||[;&|()\n])
    | (?P<word>([^\s;&|()<>'"\\]|\\.|'[^']*'|"([^"\\]|\\[\s\S])*")+) | (?P<stray>\S)""",
    re.VERBOSE,
)
_SUBSTITUTION = re.compile(r"\$\(([^()]*)\)|`([^`]*)`")
_HERE_DOCUMENT = re.compile(
    r"""(?<!<)<<(?P<tabs>-)?[ \t]*(?P<quote>['"\\]?)(?P<end>[\w.-]+)['"]?(?P<rest>[^\n]*\n)
    (?P<body>.*?)^(?(tabs)\t*)(?P=end)$""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_COMMENT_LINE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_QUOTED = re.compile(r"""\\.|'[^']*'|"([^"\\]|\\[\s\S])*\"""")


class Text:
    def __init__(self, text: str, substitutions: list[str]) -> None:
        """The text of each `$(...)` is added to `substitutions`."""
        self._substitutions, self.is_sure = substitutions, True
        while document := _HERE_DOCUMENT.search(text):
            text = text[: document.start()] + self._as_one_word(document) + text[document.end() :]
        text = self._without_substitutions(_COMMENT_LINE.sub("", text).replace("\\\n", ""))
        self.tokens = list(_TOKEN.finditer(text + "\n"))
        self.is_sure &= not any(itertools.starmap(self._is_doubtful, itertools.pairwise(self.tokens)))

    def _as_one_word(self, document: re.Match[str]) -> str:
        """Replace a here-document by one word that keeps its substitutions, since only those can read a file."""
        body = "" if document["quote"] else self._without_substitutions(document["body"])
        return f"<<< .{''.join(each[0] for each in re.finditer(SET_ASIDE, body))}{document['rest']}"

    def _without_substitutions(self, text: str) -> str:
        count = 1
        while count:
            text, count = _SUBSTITUTION.subn(self._set_aside, text)
        self.is_sure &= "$(" not in text and "`" not in text
        return text

    def _set_aside(self, substitution: re.Match[str]) -> str:
        self.is_sure &= "\n" not in (substitution[2] or "")  # perhaps two stray backquotes
        self._substitutions.append(substitution[1] or substitution[2] or "")
        return f"{UNKNOWN}{len(self._substitutions) - 1}{UNKNOWN}"

    def _is_doubtful(self, token: re.Match[str], following: re.Match[str]) -> bool:
        if token["redirection"]:
            return not following["word"] or token[0].lstrip("0123456789") in ("<<", "<<-")
        return bool(token["stray"] or re.search(rf"\$\{{[^}}]*{UNKNOWN}", token["word"] or ""))


def is_pattern(word: str) -> bool:
    """`word` is as it is written, with its quotes."""
    return bool(re.search(r"(?<!\$)[*?]|\[.+\]", _QUOTED.sub("x", word)))


def has_other_expansion(word: str) -> bool:
    """Whether the word has a ~ or a brace expansion."""
    return bool(re.search(r"(^|=)~|(?<!\$)\{.*(,|\.\.).*\}", _QUOTED.sub("x", word)))


def for_python(pattern: str) -> str:
    """A pattern that matches at least what the shell's does."""
    return re.sub(r"\*+", "*", re.sub(r"\[[^]]*\[:\w+:\][^]]*\]|\[\^[^]]*\]", "?", pattern))
