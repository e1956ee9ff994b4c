"""Parses shell text without running it: its commands, their variables and their flags."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from gradward._deploy.checker.context import UNKNOWN, Comment, Setting

_LONGEST_VALUE = 8192
_INNER = r"\$\((?:[^()]|\([^()]*+\))*+\)|\$\{[^{}\n]*+\}"  # Quotes within these are their own.
_QUOTED = rf'(?:\\.|{_INNER}|[^"\\])*+'
_PART = rf"""\$'(?:\\.|[^'\\])*+'|'[^']*+'|"{_QUOTED}"|\\.|{_INNER}|`[^`]*+`"""
_TOKEN = re.compile(
    r"(?P<space>[^\S\n]+|\\\n)|(?P<comment>#[^\n]*)|<<-?\s*['\"\\]?(?P<here>[A-Za-z_]\w*)['\"]?"
    rf"|(?P<array>[A-Za-z_]\w*+\+?=)\(|(?P<word>(?:{_PART}|[^\s;&|()<'\"\\`])++|<+)"
    r"|(?P<end>[\n;&|()])|(?P<odd>.)",
    re.DOTALL,
)
_PIECE = re.compile(rf"""'([^']*)'|"({_QUOTED})"|\\(.)|((?:{_INNER}|[^'"\\])+)""", re.DOTALL)
_VARIABLE = re.compile(
    r"\$\{(\w+)(?:\[[@*]\])?(?::?[-=]([^{}]*))?\}|\$(\w+)|\$\((\w+)\)|"
    rf"{_INNER}|`[^`]*`|\$[@*]"
)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Command:
    """One simple command, with its first and last line."""

    words: list[str]  # As typed, with their quotes.
    line: int
    last: int
    piped: bool  # Into the next.


def split_commands(text: str, line: int = 1) -> tuple[list[Command], list[Comment], int | None]:
    """The commands, the comments, and the line of a quote that is never closed."""
    commands, comments, unclosed = [], [], None
    words: list[str] = []
    array: list[str] | None = None
    at, first, here, used = 0, line, None, 0
    text += "\n"
    while token := _TOKEN.match(text, at):
        kind, at = token.lastgroup, token.end()
        first = first if words or array else line
        if kind == "comment":
            comments.append(Comment(line, token[0], used != line))
        elif kind == "word":
            (words if array is None else array).append(token[0])
        elif kind == "array":
            array = [token["array"]]
        elif kind == "here":
            here = token["here"] if _is_plain_heredoc(words) else None
        elif kind == "odd":
            unclosed = line
            break
        elif kind == "end" and array is not None:
            if token[0] == ")":
                words, array = [*words, array[0] + "\\ ".join(array[1:])], None
        elif kind == "end":
            if words:
                commands.append(Command(words, first, line, token[0] == "|" and text[at] != "|"))
            words = []
            if here and token[0] == "\n":
                end = re.compile(rf"^[ \t]*{here}$", re.MULTILINE).search(text, at)
                stop = end.end() if end else len(text)
                at, line, here = stop, line + text.count("\n", at, stop), None
        line += token[0].count("\n")
        used = line if kind == "word" else used
    return commands, comments, unclosed


def _is_plain_heredoc(words: list[str]) -> bool:
    """Whether a here-document is mere text. One that is fed to a shell is read as commands."""
    return {"sh", "bash", "sbatch", "ssh"}.isdisjoint(words)


def substitute(text: str, variables: Mapping[str, Setting]) -> str:
    """Fill in variables. One that is not known, or a command's output, becomes UNKNOWN."""
    room = _LONGEST_VALUE

    def value(found: re.Match[str]) -> str:
        nonlocal room
        known = variables.get(found[1] or found[3] or found[4] or "")
        given = known.value if known else UNKNOWN if found[2] is None else found[2].strip("'\"")
        room -= len(given)
        return given if room > 0 and "$" not in given else UNKNOWN

    return _VARIABLE.sub(value, text) if "$" in text or "`" in text else text


def expand(words: list[str], variables: Mapping[str, Setting]) -> Iterator[str]:
    """Remove quotes, fill in variables and split words, as the shell would."""
    for word in words:
        whole = "".join(
            single or escaped.strip("\n") or substitute((double or bare).replace("\\\n", " "), variables)
            for single, double, escaped, bare in _PIECE.findall(word)
        )
        if re.fullmatch(r'\$\w+|\$\{[^{}]*\}|"\$\{\w+\[@\]\}"', word):
            yield from whole.split()
        else:
            yield whole


class Flags:
    """The flags among a command's words. `--a-b 1`, `--a_b 1` and `--a-b=1` are the same.

    A flag that stands alone has the value "".
    """

    def __init__(self, words: list[str]) -> None:
        self.pairs: list[tuple[str, str]] = []
        # Whether a variable that is not known may hold more flags.
        self.hidden = any(b == UNKNOWN and not a.startswith("-") for a, b in pairwise(words))
        for word, following in zip(words, [*words[1:], "-"], strict=False):
            if re.fullmatch(r"-[Nn][0-9][\d-]*", word):  # As Slurm takes them.
                self.pairs.append((word[:2], word[2:]))
            elif word.startswith("-"):
                name, equals, value = word.partition("=")
                value = value if equals else "" if following.startswith("-") else following
                self.pairs.append((name.replace("_", "-"), value))

    def all(self, *names: str) -> list[str]:
        return [value for name, value in self.pairs if name in names]

    def get(self, *names: str) -> str | None:
        return next(iter(self.all(*names)), None)

    def has(self, *names: str) -> bool:
        return self.get(*names) is not None


def parse_count(text: object) -> int | None:
    """A number above 0. Of an elastic range such as `2:8`, the least."""
    found = re.fullmatch(r"([0-9]{1,7})(?:[:-][0-9]+)?", str(text).strip())
    return (int(found[1]) or None) if found else None
