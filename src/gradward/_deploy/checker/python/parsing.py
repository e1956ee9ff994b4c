"""Turns a script or a notebook into a syntax tree."""

import ast
import contextlib
import importlib.util
import io
import json
import re
import sys
import tokenize
import warnings
from dataclasses import dataclass, field

from gradward._deploy.checker.context import Comment
from gradward._deploy.checker.sources import SourceFile, UnreadableError, read


@dataclass
class ParsedModule:
    """A script or notebook as one syntax tree. A notebook's cells are joined into one text."""

    text: str
    tree: ast.Module
    cells: list[tuple[int, str]] = field(default_factory=list)  # Each line's place in the file, and cell.
    commands: list[tuple[int, str]] = field(default_factory=list)  # Lines for the shell.
    broken: list[tuple[int, str]] = field(default_factory=list)  # Cells that are not valid, and why.
    foreign: list[str] = field(default_factory=list)  # The magics of cells in other languages.

    def comments(self) -> list[Comment]:
        found = []
        with contextlib.suppress(tokenize.TokenError, SyntaxError):
            for token in tokenize.generate_tokens(io.StringIO(self.text).readline):
                if token.type == tokenize.COMMENT:
                    found.append(Comment(token.start[0], token.string, token.line.lstrip().startswith("#")))
        return found


def parse(source: SourceFile) -> ParsedModule:
    if source.kind == "notebook":
        return _notebook(source.text())
    try:
        text = importlib.util.decode_source(read(source.path))
    except (SyntaxError, UnicodeError, LookupError):
        text = source.text()
    return ParsedModule(text, _tree(text))


def _tree(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError) as error:
        python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
        line = getattr(error, "lineno", None)
        raise UnreadableError(f"it is not valid {python} ({getattr(error, 'msg', error)})", line) from None
    except (RecursionError, MemoryError):
        raise UnreadableError("it is nested too deeply") from None


def _notebook(raw: str) -> ParsedModule:
    try:
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(raw)["cells"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UnreadableError("it is not a notebook of format 4") from None
    result = ParsedModule("", ast.Module([], []))
    joined: list[str] = []
    # Jupyter writes a cell's lines one to a line, under its "source".
    starts = [number for number, line in enumerate(raw.split("\n"), 1) if re.match(r'\s*"source": ', line)]
    for index, (kind, text) in enumerate(cells):
        if kind != "code":
            continue
        lines, first = re.split(r"\r\n?|\n", text), len(joined) + 1
        for offset in range(len(lines)):
            in_file = starts[index] + 1 + offset if len(starts) == len(cells) else 1
            result.cells.append((in_file, f"Cell {index + 1}, line {offset + 1}"))
        joined += _python_of(lines, first, result)
    result.text = "\n".join(joined)
    result.tree = _tree(result.text)
    return result


def _python_of(lines: list[str], first: int, result: ParsedModule) -> list[str]:
    if re.match(r"%%(bash|sh|script(?! +python)|(write)?file .*\.(sh|slurm|sbatch))\b", lines[0]):
        result.commands.append((first + 1, "\n".join(lines[1:])))
        return [""] * len(lines)
    if re.match(r"%%(?!time|capture|prun|px|(script +)?python|(write)?file .*\.py)", lines[0]):
        result.foreign.append(lines[0].strip())
        return [""] * len(lines)
    with contextlib.suppress(UnreadableError):
        _tree("\n".join(lines))
        return lines
    kept, continued = [], False
    for number, line in enumerate(lines, first):
        if continued:
            result.commands[-1] = result.commands[-1][0], f"{result.commands[-1][1]}\n{line}"
            kept.append("")
        elif timed := re.match(r"(\s*)%(?:time(?:it)?|prun|px) +(?:-[nr] *\d+ +)*([^-\s].*)", line):
            kept.append(timed[1] + timed[2])
        elif magic := re.match(r"(\s*)(?:\w+ *= *)?[!%?](.*)", line):
            result.commands.append((number, magic[2]))
            kept.append(f"{magic[1]}pass" + "".join(re.findall(r"\s#.*", line)))
        else:
            kept.append(line)
        continued = line.endswith("\\") and kept[-1].strip() in ("", "pass")
    try:
        _tree("\n".join(kept))
    except UnreadableError as why:
        result.broken.append((first, str(why)))
        return [""] * len(lines)
    return kept
