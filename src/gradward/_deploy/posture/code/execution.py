"""Calls that run a file or a download as Python."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gradward._deploy.posture.code.calls import Call
from gradward._deploy.posture.code.scopes import Spot
from gradward._deploy.posture.survey import UNKNOWN, Survey

_EVALUATES = re.compile(r"(builtins\.)?(exec|eval)")
_FETCHES = re.compile(r"(requests|httpx)\..*|urllib\.request\.urlopen")
_READS = re.compile(r"open|read(lines?|_text|_bytes)?")
# Each with the keyword and the position of the file's path.
_RUNNERS = (
    (re.compile(r"runpy\.run_path"), "path_name", 0),
    (re.compile(r"importlib\.util\.spec_from_file_location"), "location", 1),
    (re.compile(r"importlib\.machinery\.Source(less)?FileLoader|imp\.load_source"), "path", 1),
)
_MOST_EXPRESSIONS = 32


def check_execution(survey: Survey, call: Call) -> set[str]:
    """Returns the project's files that the call runs, which are to be read as if it imported them."""
    if call.named(_EVALUATES) and call.node.args:
        origins = [*_origins(call)]
        if any(each.named(_FETCHES) for each in origins):
            message = f"{call.word} of a download runs whatever code its source has that day."
            survey.add("remote-code", "high", call.place, message)
            return set()
        reads = [each for each in origins if _READS.fullmatch(each.word)]
        paths = [path for each in reads for path in _paths(each)] or [UNKNOWN] * bool(reads)
    else:
        given = (call.argument(name, position) for each, name, position in _RUNNERS if call.named(each))
        paths = [path if isinstance(path, str) else UNKNOWN for values in given for path in values]
    own = [_own_file(survey, call, path) for path in paths]
    if not all(own):
        message = f"{call.word} runs what a file holds, so whoever can write that file can run any code."
        survey.add("executed-file", "medium", call.place, message)
    elif own:
        message = f"{call.word} runs {own[0]}, or whatever has that name where the job is started."
        survey.add("executed-file", "low", call.place, message, "Import it as a module.")
    return {name for name in own if name}


def _origins(call: Call) -> Iterator[Call]:
    """The calls from whose results the first argument may be made."""
    queue: list[tuple[ast.AST, Spot]] = [(call.node.args[0], call.spot)]
    for expression, spot in queue:
        for node in ast.walk(expression):
            if isinstance(node, ast.Call):
                yield Call(node, spot, call.values, call.place.file or "")
            for value, where, *_ in (
                call.values.index.visible(node, spot) if isinstance(node, ast.Name) else ()
            ):
                for each in _results(value):
                    if len(queue) < _MOST_EXPRESSIONS and (each, where) not in queue:
                        queue.append((each, where))


def _results(value: object) -> list[ast.expr]:
    """An expression itself, or what a function returns."""
    if isinstance(value, ast.FunctionDef):
        return [node.value for node in ast.walk(value) if isinstance(node, ast.Return) and node.value]
    return [value] if isinstance(value, ast.expr) else []


def _paths(read: Call) -> list[str]:
    """Empty for the `read` of a file that another call has opened."""
    method = read.node.func if isinstance(read.node.func, ast.Attribute) else None
    if read.word == "open" and (method is None or read.owner in ("io", "codecs")):
        return [path if isinstance(path, str) else UNKNOWN for path in read.argument("file", 0)]
    if method and read.word in ("open", "read_text", "read_bytes"):
        return read.values.texts(method.value, read.spot)
    return []


def _own_file(survey: Survey, call: Call, path: str) -> str | None:
    """A path's unknown start is usually the folder of `__file__`."""
    tail = path.removeprefix(f"{UNKNOWN}/")
    for folder in (survey.root / (call.place.file or "")).parent, survey.root:
        found = Path(os.path.normpath(folder / tail))
        if found.suffix == ".py" and found.is_relative_to(survey.root) and os.path.isfile(found):
            return survey.name_of(found)
    return None
