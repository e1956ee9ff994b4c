"""Splits shell text into commands, and fills in the variables that the text itself sets."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gradward._deploy.posture.survey import UNKNOWN, Setting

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
    words: list[str]  # As typed, with their quotes.
    line: int
    last: int
    piped: bool  # Into the next.


def split(text: str, line: int = 1) -> tuple[list[Command], list[tuple[int, str, bool]], int | None]:
    """The commands; the comments, with whether each has its line alone; and the line of an unclosed quote."""
    commands, comments, unclosed = [], [], None
    words: list[str] = []
    array: list[str] | None = None
    at, first, here, used = 0, line, None, 0
    text += "\n"
    while token := _TOKEN.match(text, at):
        kind, at = token.lastgroup, token.end()
        first = first if words or array else line
        if kind == "comment":
            comments.append((line, token[0], used != line))
        elif kind == "word":
            (words if array is None else array).append(token[0])
        elif kind == "array":
            array = [token["array"]]
        elif kind == "here":
            here = token["here"] if _printed(words) else None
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


def _printed(words: list[str]) -> bool:
    """Whether a here-document is mere text. One that is fed to a shell is read as commands."""
    return {"sh", "bash", "sbatch", "ssh"}.isdisjoint(words)


def substitute(text: str, variables: Mapping[str, Setting]) -> str:
    room = _LONGEST_VALUE

    def value(found: re.Match[str]) -> str:
        nonlocal room
        known = variables.get(found[1] or found[3] or found[4] or "")
        given = known.value if known else UNKNOWN if found[2] is None else found[2].strip("'\"")
        room -= len(given)
        return given if room > 0 and "$" not in given else UNKNOWN

    return _VARIABLE.sub(value, text) if "$" in text or "`" in text else text


def expand(words: list[str], variables: Mapping[str, Setting]) -> Iterator[str]:
    for word in words:
        whole = "".join(
            single or escaped.strip("\n") or substitute((double or bare).replace("\\\n", " "), variables)
            for single, double, escaped, bare in _PIECE.findall(word)
        )
        if re.fullmatch(r'\$\w+|\$\{[^{}]*\}|"\$\{\w+\[@\]\}"', word):
            yield from whole.split()
        else:
            yield whole
