"""Reads a project's modules one at a time, and follows names from one into another."""

import ast
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gradward._deploy.posture.code import inputs, reductions
from gradward._deploy.posture.code.calls import Call, place_of
from gradward._deploy.posture.code.execution import check_execution
from gradward._deploy.posture.code.parsing import Parsed, parse
from gradward._deploy.posture.code.scopes import Index, Spot, word_of
from gradward._deploy.posture.code.values import Ref, Table, Value, Values
from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.launch.commands import Script
from gradward._deploy.posture.supply.requirements import check_install
from gradward._deploy.posture.survey import UNKNOWN, Survey, in_tests, quoted
from gradward._deploy.posture.walk import Source, Unreadable

_SHELL = re.compile(r"os\.(system|popen)|subprocess\.(run|call|check_call|check_output|Popen)")
_SET_VARIABLE, _SETUP = re.compile(r"os\.(environ\.setdefault|putenv)"), re.compile(r"setuptools\.setup")
_SET_VARIABLES = re.compile(r"os\.environ\.update")
_MOST_HOPS = 6


class Project:
    def __init__(self, survey: Survey, sources: Iterable[Source]) -> None:
        self._survey, self._queue = survey, list(sources)
        self._exports: dict[Path, tuple[dict[str, list[Value]], list[str]]] = {}
        self._linked: dict[tuple[str, Path], list[Value]] = {}
        self._module = functools.cache(self._find)
        self._bases = functools.cache(self._search_path)
        tops = (each for each in (survey.root, *survey.root.parents) if _is_project(each))
        top = next(tops, survey.root)
        self._above = [] if top == survey.root else [top, top / "src"]
        self.outlines: dict[str, reductions.Outline] = {}

    def read(self) -> None:
        """Also the modules that they import from under the same folder, even through a link."""
        survey, seen = self._survey, {source.name for source in self._queue}
        for source in self._queue:
            try:
                self._read(source, parse(source))
            except Unreadable as why:
                survey.unreadable(source.name, str(why), why.line)
            except RecursionError:
                survey.unreadable(source.name, "it is nested too deeply")
            else:
                survey.examined.add(source.name)
                for name in sorted(self.outlines[source.name].imports - seen):
                    seen.add(name)
                    self._queue.append(Source(survey.root / name, name, "python"))

    def _read(self, source: Source, parsed: Parsed) -> None:
        survey, folder = self._survey, source.path.parent
        index = Index(parsed.tree, self._package(folder))
        values = Values(index, lambda ref: self._link(ref, folder))
        outline = self.outlines[source.name] = reductions.Outline(used=index.used)
        for name in index.imports:
            if found := [survey.name_of(path) for path, _ in self._along(name, folder)]:
                outline.imports.update(found)
            else:
                self._note_if_outside(name.partition(".")[0])
        script = Script(survey, source.name)
        for node, spot in index.calls:
            call = Call(node, spot, values, source.name)
            inputs.check_call(survey, call)
            outline.imports |= check_execution(survey, call)
            reductions.note_call(survey, outline, call, index)
            _note_setup(survey, script, call)
        for target, value, spot in index.stores:
            _note_store(survey, script, values, target, value, spot, place_of(source.name, target))
        for part, offset, stride in index.deals:
            if inputs.is_by_rank(offset, stride):
                survey.add("predictable-sharding", "low", place_of(source.name, part), inputs.BY_POSITION)
        for line, text in parsed.commands:
            script.read(re.sub(r"^env +", "export ", text), line, depth=1)
        for magic in parsed.foreign:
            survey.skip(f"The {quoted(magic)} cells of {source.name}", "they are neither Python nor shell")
        for line, why in parsed.broken:
            survey.unreadable(source.name, why, line)
        script.finish(share=not in_tests(source.name))
        if parsed.cells:
            survey.cells[source.name] = parsed.cells
        if "gradward:" in parsed.text.lower():
            survey.comments[source.name] = parsed.comments()

    def _note_if_outside(self, name: str) -> None:
        """As when `scripts/train.py` imports the package beside `scripts`."""
        for base in self._above:
            path = self._module(base, name)
            if path and path.suffix == ".py" and not path.is_relative_to(self._survey.root):
                why = f"it lies outside the folder. Check {base}"
                self._survey.skip(f"The imported module {name}", why)

    def _package(self, folder: Path) -> str:
        """Its name from the examined folder, under which relative imports are found again."""
        return ".".join(("<root>", *folder.relative_to(self._survey.root).parts))

    def _search_path(self, folder: Path) -> list[tuple[Path, str]]:
        """Where a script in `folder` may import from, each with the prefix that a name must have."""
        root = self._survey.root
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
                index = Index(parse(Source(path, "", "python")).tree, self._package(path.parent))
                self._exports[path] = Values(index, lambda ref: [ref]).exports(), index.stars
            except Unreadable:  # It is reported when its own turn comes.
                self._exports[path] = {}, []
        return self._exports[path]


def _is_project(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (".git", "pyproject.toml", "setup.py"))


def _note_setup(survey: Survey, script: Script, call: Call) -> None:
    if call.named(_SET_VARIABLE):
        for name in call.texts("key", 0):
            for value in call.texts("value", 1):
                script.set(name, value, call.place)
    elif call.named(_SET_VARIABLES):
        given = [each.entries for each in call.argument("other", 0) if isinstance(each, Table)]
        for key, values in (pair for entries in (*given, call.keywords) for pair in entries.items()):
            if values:
                script.set(
                    str(key), str(values[0]) if isinstance(values[0], str | int) else UNKNOWN, call.place
                )
    elif call.named(_SHELL):
        for command in call.argument("args", 0):
            if isinstance(command, Table):
                words = [each if isinstance(each, str) else UNKNOWN for each in command.entries.get(None, [])]
                script.run(words, call.place)
            elif isinstance(command, str):
                script.read(command, call.place.line or 1, 1, call.place)
    elif call.named(_SETUP):
        constants = (node for node in ast.walk(call.node) if isinstance(node, ast.Constant))
        places = {node.value: place_of(call.place.file or "", node) for node in constants}
        for table in call.argument("install_requires"):
            for each in table.entries.get(None, []) if isinstance(table, Table) else []:
                if isinstance(each, str):
                    check_install(survey, [each], places.get(each, call.place))


def _note_store(
    survey: Survey,
    script: Script,
    values: Values,
    target: ast.expr,
    value: ast.expr,
    spot: Spot,
    place: Place,
) -> None:
    if isinstance(target, ast.Subscript) and "os.environ" in values.names(target.value, spot):
        script.set(values.texts(target.slice, spot)[0], values.texts(value, spot)[0], place)
    elif (
        isinstance(target, ast.Attribute)
        and re.search("verify|check_hostname|https_context", target.attr)
        and inputs.turns_verification_off(
            target.attr, {word_of(target.value), *values.names(target.value, spot)}, values.of(value, spot)
        )
    ):
        survey.add("tls-verification-off", "high", place, "Any server's certificate is accepted after this.")
