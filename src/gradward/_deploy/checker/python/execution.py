"""Finds calls that run a file, a download or a hub repository as Python."""

import ast
import re
from collections.abc import Iterator

from gradward._deploy.checker.context import UNKNOWN, CheckContext
from gradward._deploy.checker.python.calls import Call
from gradward._deploy.checker.python.downloads import COMMIT, check_hub
from gradward._deploy.checker.python.symbols import Block
from gradward._deploy.checker.python.values import Composite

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
_HUB = re.compile(r"torch\.hub\.(load|list|help)")


def check_execution(context: CheckContext, call: Call) -> set[str]:
    """Returns the project's files that the call runs, which are to be read as if it imported them."""
    if call.named(_EVALUATES) and call.node.args:
        origins = [*_origins(call)]
        if any(each.named(_FETCHES) for each in origins):
            message = f"{call.word} of a download runs whatever code its source has that day."
            context.add("remote-code", "high", call.location, message)
            return set()
        reads = [each for each in origins if _READS.fullmatch(each.word)]
        paths = [path for each in reads for path in _paths(each)] or [UNKNOWN] * bool(reads)
    else:
        given = (call.argument(name, position) for each, name, position in _RUNNERS if call.named(each))
        paths = [path if isinstance(path, str) else UNKNOWN for values in given for path in values]
    own = [_own_file(context, call, path) for path in paths]
    if not all(own):
        message = f"{call.word} runs what a file holds, so whoever can write that file can run any code."
        context.add("executed-file", "medium", call.location, message)
    elif own:
        message = f"{call.word} runs {own[0]}, or whatever has that name where the job is started."
        context.add("executed-file", "low", call.location, message, "Import it as a module.")
    return {name for name in own if name}


def _origins(call: Call) -> Iterator[Call]:
    """The calls from whose results the first argument may be made."""
    queue: list[tuple[ast.AST, Block]] = [(call.node.args[0], call.block)]
    for expression, block in queue:
        for node in ast.walk(expression):
            if isinstance(node, ast.Call):
                yield Call(node, block, call.evaluator, call.location.file or "")
            for value, where, *_ in call.symbols.visible(node, block) if isinstance(node, ast.Name) else ():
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
        return read.evaluator.texts(method.value, read.block)
    return []


def _own_file(context: CheckContext, call: Call, path: str) -> str | None:
    """The project's module at `path`. An unknown start is taken for the folder of `__file__`."""
    found = context.find_file(path.removeprefix(f"{UNKNOWN}/"), call.location.file or "")
    return context.name_of(found) if found and found.suffix == ".py" else None


def check_remote_code(context: CheckContext, call: Call) -> None:
    """Report a hub's code that is run. Any other call is checked for an unpinned download instead."""
    tables = (each for values in call.keywords.values() for each in values if isinstance(each, Composite))
    forwarded = any(True in table.entries.get("trust_remote_code", ()) for table in tables)
    if (forwarded or call.may_be("trust_remote_code", True)) and call.word not in ("dict", "update"):
        what, pins = "trust_remote_code=True", call.texts("code_revision") or call.texts("revision")
    elif (name := call.named(_HUB)) and "local" not in call.texts("source"):
        what, pins = name, call.texts("repo_or_dir", 0)
    else:
        check_hub(context, call)
        return
    if pins and all(map(COMMIT.fullmatch, pins)):
        context.add(
            "remote-code", "low", call.location, f"{what} runs a repository's code, at a fixed commit."
        )
    else:
        context.add(
            "remote-code", "high", call.location, f"{what} runs whatever code its source has that day."
        )
