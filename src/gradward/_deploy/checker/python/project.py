"""Reads a project's modules one at a time, and follows names from one into another."""

import ast
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gradward._deploy.checker.config.requirements import check_pip_install
from gradward._deploy.checker.config.scripts import ShellInterpreter
from gradward._deploy.checker.context import UNKNOWN, CheckContext, in_tests, shortened
from gradward._deploy.checker.python.calls import Call, location_of
from gradward._deploy.checker.python.deserialization import check_deserialization
from gradward._deploy.checker.python.downloads import check_downloads, check_tls, turns_verification_off
from gradward._deploy.checker.python.execution import check_execution, check_remote_code
from gradward._deploy.checker.python.parsing import ParsedModule, parse
from gradward._deploy.checker.python.symbols import SymbolTable, last_name
from gradward._deploy.checker.python.training import (
    ModuleSummary,
    check_sharding,
    check_strides,
    note_call,
)
from gradward._deploy.checker.python.values import Composite, Evaluator, Ref, Value
from gradward._deploy.checker.sources import SourceFile, UnreadableError

_SHELL = re.compile(r"os\.(system|popen)|subprocess\.(run|call|check_call|check_output|Popen)")
_SET_VARIABLE, _SETUP = re.compile(r"os\.(environ\.setdefault|putenv)"), re.compile(r"setuptools\.setup")
_SET_VARIABLES = re.compile(r"os\.environ\.update")
_RULES = check_deserialization, check_remote_code, check_downloads, check_tls, check_sharding
_MOST_HOPS = 6


class Project:
    """Applies the rules to each Python module of a project, and resolves imports between the modules."""

    def __init__(self, context: CheckContext, sources: Iterable[SourceFile]) -> None:
        self._context, self._queue = context, list(sources)
        self._exports: dict[Path, tuple[dict[str, list[Value]], list[str]]] = {}
        self._linked: dict[tuple[str, Path], list[Value]] = {}
        self._module = functools.cache(self._find)
        self._bases = functools.cache(self._search_path)
        tops = (each for each in (context.root, *context.root.parents) if _is_project(each))
        top = next(tops, context.root)
        self._above = [] if top == context.root else [top, top / "src"]
        self.summaries: dict[str, ModuleSummary] = {}

    def read(self) -> None:
        """Check the modules, and those that they import from under the same folder, even through a link."""
        context, seen = self._context, {source.name for source in self._queue}
        for source in self._queue:
            try:
                self._read(source, parse(source))
            except UnreadableError as why:
                context.unreadable(source.name, str(why), why.line)
            except RecursionError:
                context.unreadable(source.name, "it is nested too deeply")
            else:
                context.examined.add(source.name)
                for name in sorted(self.summaries[source.name].imports - seen):
                    seen.add(name)
                    self._queue.append(SourceFile(context.root / name, name, "python"))

    def _read(self, source: SourceFile, parsed: ParsedModule) -> None:
        context, folder = self._context, source.path.parent
        symbols = SymbolTable(parsed.tree, self._package(folder))
        evaluator = Evaluator(symbols, lambda ref: self._link(ref, folder))
        summary = self.summaries[source.name] = ModuleSummary(used=symbols.used)
        for name in symbols.imports:
            if found := [context.name_of(path) for path, _ in self._along(name, folder)]:
                summary.imports.update(found)
            else:
                self._note_if_outside(name.partition(".")[0])
        script = ShellInterpreter(context, source.name)
        for node, block in symbols.calls:
            call = Call(node, block, evaluator, source.name)
            for rule in _RULES:
                rule(context, call)
            summary.imports |= check_execution(context, call)
            note_call(context, summary, call)
            _note_setup(context, script, call)
        _check_assignments(context, script, evaluator, source.name)
        check_strides(context, symbols, source.name)
        for line, text in parsed.commands:
            script.read(re.sub(r"^env +", "export ", text), line, depth=1)
        for magic in parsed.foreign:
            context.skip(
                f"The {shortened(magic)} cells of {source.name}", "they are neither Python nor shell"
            )
        for line, why in parsed.broken:
            context.unreadable(source.name, why, line)
        script.finish(share=not in_tests(source.name))
        if parsed.cells:
            context.cells[source.name] = parsed.cells
        if "gradward:" in parsed.text.lower():
            context.comments[source.name] = parsed.comments()

    def _note_if_outside(self, name: str) -> None:
        """List an import from outside the folder, as when `scripts/train.py` uses a sibling package."""
        for base in self._above:
            path = self._module(base, name)
            if path and path.suffix == ".py" and not path.is_relative_to(self._context.root):
                why = f"it lies outside the folder. Check {base}"
                self._context.skip(f"The imported module {name}", why)

    def _package(self, folder: Path) -> str:
        """The folder's dotted name under the root, against which relative imports are resolved."""
        return ".".join(("<root>", *folder.relative_to(self._context.root).parts))

    def _search_path(self, folder: Path) -> list[tuple[Path, str]]:
        """Where a script in `folder` may import from, each with the prefix that a name must have."""
        root = self._context.root
        above = [each for each in (folder, *folder.parents) if each.is_relative_to(root)]
        bases = [(each, "") for each in (*above, root / "src")]
        return [*bases, (root, "<root>."), (root, f"{root.name}.")]

    def _find(self, base: Path, name: str) -> Path | None:
        """The module's file, or for a package without one, its folder."""
        for path in base / f"{name}.py", base / name / "__init__.py", base / name:
            if os.path.isdir(path) if path.name == name else os.path.lexists(path):
                return path
        return None

    def _along(self, name: str, folder: Path) -> Iterator[tuple[Path, list[str]]]:
        """The project's modules that a dotted name passes through, each with the rest of the name."""
        for base, prefix in self._bases(folder):
            if not name.startswith(prefix):
                continue
            parts, found = name.removeprefix(prefix).split("."), False
            if prefix and (path := self._module(base, "__init__")):
                yield path, parts
            while parts and parts[0].isidentifier() and (path := self._module(base, parts[0])):
                base, parts = base / parts[0], parts[1:]
                if path != base:
                    found = True
                    yield path, parts
            if found:
                return

    def _link(self, ref: Ref, folder: Path, hops: int = 0) -> list[Value]:
        if (key := (ref.name, folder)) not in self._linked:
            self._linked[key] = []  # For modules that import each other.
            self._linked[key] = list(self._follow(ref.name, folder, hops))[:8] if hops < _MOST_HOPS else []
        return (
            [*self._linked[key], ref]
            if all(isinstance(v, Ref) for v in self._linked[key])
            else self._linked[key]
        )

    def _follow(self, name: str, folder: Path, hops: int) -> Iterator[Value]:
        for path, rest in list(self._along(name, folder))[-1:]:
            if not rest:
                continue
            exports, stars = self._exported(path)
            for value in exports.get(rest[0], [Ref(f"{star}.{rest[0]}") for star in stars]):
                if isinstance(value, Ref):
                    whole = Ref(".".join([value.name, *rest[1:]]), None, value.preset)
                    yield from self._link(whole, path.parent, hops + 1)
                elif len(rest) == 1 and value != UNKNOWN:
                    yield value

    def _exported(self, path: Path) -> tuple[dict[str, list[Value]], list[str]]:
        if path not in self._exports:
            try:
                symbols = SymbolTable(parse(SourceFile(path, "", "python")).tree, self._package(path.parent))
                self._exports[path] = Evaluator(symbols, lambda ref: [ref]).exports(), symbols.stars
            except UnreadableError:  # Reported when that file itself is checked.
                self._exports[path] = {}, []
        return self._exports[path]


def _is_project(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (".git", "pyproject.toml", "setup.py"))


def _note_setup(context: CheckContext, script: ShellInterpreter, call: Call) -> None:
    """Hand calls that set variables, start commands or list requirements to the rules for those."""
    if call.named(_SET_VARIABLE):
        for name in call.texts("key", 0):
            for value in call.texts("value", 1):
                script.set(name, value, call.location)
    elif call.named(_SET_VARIABLES):
        given = [each.entries for each in call.argument("other", 0) if isinstance(each, Composite)]
        for key, values in (pair for entries in (*given, call.keywords) for pair in entries.items()):
            if values:
                script.set(
                    str(key), str(values[0]) if isinstance(values[0], str | int) else UNKNOWN, call.location
                )
    elif call.named(_SHELL):
        for command in call.argument("args", 0):
            if isinstance(command, Composite):
                words = [each if isinstance(each, str) else UNKNOWN for each in command.entries.get(None, [])]
                script.run(words, call.location)
            elif isinstance(command, str):
                script.read(command, call.location.line or 1, 1, call.location)
    elif call.named(_SETUP):
        constants = (node for node in ast.walk(call.node) if isinstance(node, ast.Constant))
        locations = {node.value: location_of(call.location.file or "", node) for node in constants}
        for table in call.argument("install_requires"):
            for each in table.entries.get(None, []) if isinstance(table, Composite) else []:
                if isinstance(each, str):
                    check_pip_install(context, [each], locations.get(each, call.location))


def _check_assignments(context: CheckContext, script: ShellInterpreter, values: Evaluator, file: str) -> None:
    """Check assignments to `os.environ`, and to attributes that turn TLS verification off."""
    for target, value, block in values.symbols.stores:
        location = location_of(file, target)
        if isinstance(target, ast.Subscript) and "os.environ" in values.names(target.value, block):
            script.set(values.texts(target.slice, block)[0], values.texts(value, block)[0], location)
        elif isinstance(target, ast.Attribute) and re.search(
            "verify|check_hostname|https_context", target.attr
        ):
            owners = {last_name(target.value), *values.names(target.value, block)}
            if turns_verification_off(target.attr, owners, values.of(value, block)):
                message = "Any server's certificate is accepted after this."
                context.add("tls-verification-off", "high", location, message)
