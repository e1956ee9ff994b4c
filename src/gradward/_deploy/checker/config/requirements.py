"""Reads and checks requirements: pip's files, pyproject.toml, lock files and conda's environments."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gradward._deploy.checker.addresses import check_download, redacted
from gradward._deploy.checker.config.shell import Flags
from gradward._deploy.checker.config.yaml_nodes import YamlNode
from gradward._deploy.checker.context import UNKNOWN, CheckContext, Dependency, shortened
from gradward._deploy.checker.findings import Location, Severity
from gradward._deploy.checker.sources import SourceFile, UnreadableError

_INDEXES = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")
_INCLUDES = ("-r", "--requirement", "-c", "--constraint")
# The flags of pip, and the redirections, whose next word is no requirement.
_VALUED = {*_INDEXES, *_INCLUDES, "--trusted-host", "-t", "--target", "--prefix", "--python", "--root"}
_VALUED |= {"--only-binary", "--no-binary", "--cache-dir", "--timeout", "--retries", "--root-user-action"}
_VALUED |= {"--progress-bar", "--default-timeout", "--upgrade-strategy", "--cert", ">", ">>", "2>"}
_LONGEST = 2000


def read_requirements(context: CheckContext, source: SourceFile, text: str) -> list[Path]:
    """Read a requirements file of pip, and return the files that it includes."""
    locks = "constraints" in source.path.name or "lock" in source.path.name
    return _read_lines(context, source, _lines(source.name, text), None if locks else "medium")


def _read_lines(
    context: CheckContext, source: SourceFile, lines: Iterable[tuple[str, Location]], loose: Severity | None
) -> list[Path]:
    included = []
    for line, location in lines:
        if line.startswith("-") and not line.startswith(("-e", "--editable")):
            flags = Flags(re.sub(r"^(-[rcif])(?=[^\s=])", r"\1 ", line).split())
            _check_indexes(context, flags, location)
            for name in flags.all(*_INCLUDES):
                if "://" in name:
                    context.skip_requirements(redacted(name), "requirements at a URL are not fetched")
                else:
                    included.append(Path(os.path.normpath(source.path.parent / name)))
        elif not _add(context, re.split(r"\s-[-fi]", line)[0], location, loose):
            context.unreadable(source.name, "this line is no requirement that pip accepts", location.line)
    return included


def check_pip_install(context: CheckContext, words: list[str], location: Location) -> None:
    """Check the arguments of a `pip install` command."""
    flags = Flags(words)
    _check_indexes(context, flags, location)
    for before, word in zip(["", *words], words, strict=False):
        tool = word in ("pip", "setuptools", "wheel")
        if before not in _VALUED and not word.startswith("-") and UNKNOWN not in word and not tool:
            _add(context, word, location, None if flags.has("-c", "--constraint") else "low")


def read_toml_requirements(
    context: CheckContext, source: SourceFile, text: str, values: Mapping[str, Any]
) -> None:
    """Read a pyproject.toml, a Pipfile or a lock file in TOML."""
    lines: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        for word in re.findall(r"""'([^']+)'|"([^"]+)"|^\s*([\w.-]+)\s*=""", line[:_LONGEST]):
            lines.setdefault("".join(word), number)
        if named := re.match(r'name = "(.+)"', line):  # A lock file also lists it under those that need it.
            lines[named[1]] = number
    project, poetry = values.get("project"), _within(values, "tool", "poetry")
    optional = *_values(_within(project, "optional-dependencies")), *_values(values.get("dependency-groups"))
    # Extras are ranges by custom, and may never be installed. Their pins are still worth looking up.
    pinned = [line for each in optional for line in _as_list(each) if "==" in str(line).partition(";")[0]]
    for line in map(str, (*_as_list(_within(project, "dependencies")), *pinned)):
        _add(context, line, Location(source.name, lines.get(line)), "low")
    for indexes in _within(values, "tool", "uv", "index"), _within(poetry, "source"), values.get("source"):
        for url in (str(_within(index, "url")) for index in _as_list(indexes)):
            check_download(context, url, Location(source.name, lines.get(url)))
    for table in _within(poetry, "dependencies"), values.get("packages"):
        for name, wanted in table.items() if isinstance(table, dict) else ():
            version = str(wanted.get("version", "*") if isinstance(wanted, dict) else wanted)
            spec = re.sub(r"^[\^~](?=\d)", ">=", "==" * version[:1].isdigit() + version.removeprefix("*"))
            if name != "python":
                _add(context, name + spec, Location(source.name, lines.get(name)), "low")
    for package in _as_list(values.get("package") or values.get("packages")):
        local = _within(package, "source", "editable") or _within(package, "source", "virtual")
        if (name := _within(package, "name")) and (version := _within(package, "version")) and not local:
            _add(context, f"{name}=={version}", Location(source.name, lines.get(str(name))), None)


def read_setup_cfg(context: CheckContext, source: SourceFile, text: str) -> None:
    listing = False
    for number, whole in enumerate(text.split("\n"), 1):
        line = re.split(r"(?:^|\s)#|^\s*;", whole)[0].rstrip()
        if line and not line[0].isspace():
            key, _, line = line.partition("=")
            listing = key.strip() == "install_requires"
        if listing:
            _add(context, line, Location(source.name, number), "low")


def read_pipenv_lock(context: CheckContext, source: SourceFile, text: str) -> None:
    try:
        locked = [pair for group in ("default", "develop") for pair in json.loads(text)[group].items()]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UnreadableError("it is not a lock file of Pipenv") from None
    lines = {line.strip(' \t":{'): number for number, line in enumerate(text.split("\n"), 1)}
    for name, entry in locked:
        _add(
            context, f"{name}{_within(entry, 'version') or ''}", Location(source.name, lines.get(name)), None
        )


def read_conda(context: CheckContext, source: SourceFile, document: YamlNode) -> None:
    for item in document["dependencies"]:
        lines = [(line.text, line.location) for line in item["pip"] if line.text]
        context.requirement_files += _read_lines(context, source, lines, "medium")
        if found := re.fullmatch(r"(?:.*::)?([\w.-]+) *(?:(==?)|([<>!~]))?(.*)", item.text[:_LONGEST]):
            if not (found[2] or (found[4] and not found[3])) and found[1] != "pip":
                context.add(
                    "unpinned-requirement", "low", item.location, f"{shortened(item.text)} is not pinned."
                )
            if found[1] == "pytorch":
                version = found[4].partition("=")[0] if found[2] else ""
                _add(context, f"torch=={version}" if version else item.text[2:], item.location, None)
    what = f"Known vulnerabilities of conda's packages in {document.location.file}"
    context.skip_requirements(what, "pip-audit has none")


def check_pins(context: CheckContext) -> None:
    locked = {
        dependency.name for dependency in context.dependencies if dependency.pin and dependency.loose is None
    }
    for dependency in context.dependencies:
        if dependency.loose and not dependency.pin and dependency.name not in locked:
            wanted = shortened(f"{dependency.name}{dependency.versions}")
            message = f"{wanted} installs whatever is newest on the day."
            context.add("unpinned-requirement", dependency.loose, dependency.location, message)


def _lines(file: str, text: str) -> Iterator[tuple[str, Location]]:
    parts: list[str] = []
    for number, line in enumerate(f"{text}\n".split("\n"), 1):
        parts.append(re.split(r"(?:^|\s)#", line)[0].strip())
        if not parts[-1].endswith("\\"):
            if whole := " ".join(part.removesuffix("\\") for part in parts).strip():
                yield whole, Location(file, number - len(parts) + 1, number)
            parts = []


def _add(context: CheckContext, line: str, location: Location, loose: Severity | None) -> bool:
    """Record one requirement. Returns False if the line is none that pip accepts."""
    line = re.sub(r"^(-e|--editable)[\s=]*", "", line.strip())[:_LONGEST]
    if found := re.search(r"\b[a-z+]+://\S+", line):
        url, hashed = found[0], bool(re.search(r"@[0-9a-f]{40}\b|[#&]sha256=", found[0]))
        check_download(context, url, location, hashed)
        if not url.startswith("file:"):
            context.skip_requirements(
                f"Known vulnerabilities of {redacted(url)}", "it does not come from an index"
            )
            if loose and not hashed:
                fix = "Add the commit's full hash after an @, or the archive's #sha256=."
                context.add("unpinned-requirement", loose, location, f"{redacted(url)} can change.", fix)
        return True
    if re.match(r"[./~$]|[\w.-]+/|.*\.(whl|tar\.gz|zip)\b", line):
        return True  # A local path or archive.
    try:
        wanted = Requirement(line)
    except InvalidRequirement:
        return False
    context.dependencies.append(Dependency(canonicalize_name(wanted.name), wanted.specifier, location, loose))
    return True


def _check_indexes(context: CheckContext, flags: Flags, location: Location) -> None:
    for url in flags.all(*_INDEXES, *_INCLUDES):
        check_download(context, url, location)
    for host in flags.all("--trusted-host"):
        context.add(
            "tls-verification-off", "high", location, f"pip accepts any certificate from {redacted(host)}."
        )


def _within(table: Any, *keys: str) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def _values(table: object) -> list[Any]:
    return list(table.values()) if isinstance(table, dict) else []


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
