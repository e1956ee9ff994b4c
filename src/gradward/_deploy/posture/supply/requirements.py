"""Requirements, as pip's files, pyproject.toml, lock files and conda's environments list them."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gradward._deploy.posture.addresses import check_download, shown
from gradward._deploy.posture.findings import Place, Severity
from gradward._deploy.posture.launch.flags import Flags
from gradward._deploy.posture.survey import UNKNOWN, Need, Survey, quoted
from gradward._deploy.posture.walk import Source, Unreadable
from gradward._deploy.posture.yaml_nodes import Node

_INDEXES = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")
_INCLUDES = ("-r", "--requirement", "-c", "--constraint")
_VALUED: tuple[str, ...] = (
    *_INDEXES,
    *_INCLUDES,
    "--trusted-host",
    "-t",
    "--target",
    "--prefix",
    "--python",
    "--root",
)
_VALUED += ("--only-binary", "--no-binary", "--cache-dir", "--timeout", "--retries", "--root-user-action")
_VALUED += ("--progress-bar", "--default-timeout", "--upgrade-strategy", "--cert", ">", ">>", "2>")
_LONGEST = 2000


def read_requirements(survey: Survey, source: Source, text: str) -> list[Path]:
    """Returns the files that it includes."""
    locks = "constraints" in source.path.name or "lock" in source.path.name
    return _read_lines(survey, source, _lines(source.name, text), None if locks else "medium")


def _read_lines(
    survey: Survey, source: Source, lines: Iterable[tuple[str, Place]], loose: Severity | None
) -> list[Path]:
    included = []
    for line, place in lines:
        if line.startswith("-") and not line.startswith(("-e", "--editable")):
            flags = Flags(re.sub(r"^(-[rcif])(?=[^\s=])", r"\1 ", line).split())
            _check_indexes(survey, flags, place)
            for name in flags.all(*_INCLUDES):
                if "://" in name:
                    survey.skip_requirements(shown(name), "requirements at a URL are not fetched")
                else:
                    included.append(Path(os.path.normpath(source.path.parent / name)))
        elif not _add(survey, re.split(r"\s-[-fi]", line)[0], place, loose):
            survey.unreadable(source.name, "this line is no requirement that pip accepts", place.line)
    return included


def check_install(survey: Survey, words: list[str], place: Place) -> None:
    """The arguments of `pip install`."""
    flags = Flags(words)
    _check_indexes(survey, flags, place)
    for before, word in zip(["", *words], words, strict=False):
        tool = word in ("pip", "setuptools", "wheel")
        if before not in _VALUED and not word.startswith("-") and UNKNOWN not in word and not tool:
            _add(survey, word, place, None if flags.has("-c", "--constraint") else "low")


def read_project(survey: Survey, source: Source, text: str, values: Mapping[str, Any]) -> None:
    """A pyproject.toml, a Pipfile or a lock file in TOML."""
    lines: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        for word in re.findall(r"""'([^']+)'|"([^"]+)"|^\s*([\w.-]+)\s*=""", line[:_LONGEST]):
            lines.setdefault("".join(word), number)
        if named := re.match(r'name = "(.+)"', line):  # A lock file also lists it under those that need it.
            lines[named[1]] = number
    project, poetry = values.get("project"), _within(values, "tool", "poetry")
    optional = *_values(_within(project, "optional-dependencies")), *_values(values.get("dependency-groups"))
    # Extras are ranges by custom, and may never be installed. Their pins are still worth looking up.
    pinned = [line for each in optional for line in _listed(each) if "==" in str(line).partition(";")[0]]
    for line in map(str, (*_listed(_within(project, "dependencies")), *pinned)):
        _add(survey, line, Place(source.name, lines.get(line)), "low")
    for indexes in _within(values, "tool", "uv", "index"), _within(poetry, "source"), values.get("source"):
        for url in (str(_within(index, "url")) for index in _listed(indexes)):
            check_download(survey, url, Place(source.name, lines.get(url)))
    for table in _within(poetry, "dependencies"), values.get("packages"):
        for name, wanted in table.items() if isinstance(table, dict) else ():
            version = str(wanted.get("version", "*") if isinstance(wanted, dict) else wanted)
            spec = re.sub(r"^[\^~](?=\d)", ">=", "==" * version[:1].isdigit() + version.removeprefix("*"))
            if name != "python":
                _add(survey, name + spec, Place(source.name, lines.get(name)), "low")
    for package in _listed(values.get("package") or values.get("packages")):
        local = _within(package, "source", "editable") or _within(package, "source", "virtual")
        if (name := _within(package, "name")) and (version := _within(package, "version")) and not local:
            _add(survey, f"{name}=={version}", Place(source.name, lines.get(str(name))), None)


def read_setup(survey: Survey, source: Source, text: str) -> None:
    """A setup.cfg."""
    listing = False
    for number, whole in enumerate(text.split("\n"), 1):
        line = re.split(r"(?:^|\s)#|^\s*;", whole)[0].rstrip()
        if line and not line[0].isspace():
            key, _, line = line.partition("=")
            listing = key.strip() == "install_requires"
        if listing:
            _add(survey, line, Place(source.name, number), "low")


def read_pipenv_lock(survey: Survey, source: Source, text: str) -> None:
    try:
        locked = [pair for group in ("default", "develop") for pair in json.loads(text)[group].items()]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Unreadable("it is not a lock file of Pipenv") from None
    lines = {line.strip(' \t":{'): number for number, line in enumerate(text.split("\n"), 1)}
    for name, entry in locked:
        _add(survey, f"{name}{_within(entry, 'version') or ''}", Place(source.name, lines.get(name)), None)


def read_conda(survey: Survey, source: Source, document: Node) -> None:
    for item in document["dependencies"]:
        lines = [(line.text, line.place) for line in item["pip"] if line.text]
        survey.installed += _read_lines(survey, source, lines, "medium")
        if found := re.fullmatch(r"(?:.*::)?([\w.-]+) *(?:(==?)|([<>!~]))?(.*)", item.text[:_LONGEST]):
            if not (found[2] or (found[4] and not found[3])) and found[1] != "pip":
                survey.add("unpinned-requirement", "low", item.place, f"{quoted(item.text)} is not pinned.")
            if found[1] == "pytorch":
                version = found[4].partition("=")[0] if found[2] else ""
                _add(survey, f"torch=={version}" if version else item.text[2:], item.place, None)
    what = f"Known vulnerabilities of conda's packages in {document.place.file}"
    survey.skip_requirements(what, "pip-audit has none")


def check_pins(survey: Survey) -> None:
    locked = {need.name for need in survey.needs if need.pin and need.loose is None}
    for need in survey.needs:
        if need.loose and not need.pin and need.name not in locked:
            message = f"{quoted(need.name + str(need.versions))} installs whatever is newest on the day."
            survey.add("unpinned-requirement", need.loose, need.place, message)


def _lines(file: str, text: str) -> Iterator[tuple[str, Place]]:
    parts: list[str] = []
    for number, line in enumerate(f"{text}\n".split("\n"), 1):
        parts.append(re.split(r"(?:^|\s)#", line)[0].strip())
        if not parts[-1].endswith("\\"):
            if whole := " ".join(part.removesuffix("\\") for part in parts).strip():
                yield whole, Place(file, number - len(parts) + 1, number)
            parts = []


def _add(survey: Survey, line: str, place: Place, loose: Severity | None) -> bool:
    """Whether the line is a requirement."""
    line = re.sub(r"^(-e|--editable)[\s=]*", "", line.strip())[:_LONGEST]
    if found := re.search(r"\b[a-z+]+://\S+", line):
        url, hashed = found[0], bool(re.search(r"@[0-9a-f]{40}\b|[#&]sha256=", found[0]))
        check_download(survey, url, place, hashed)
        if not url.startswith("file:"):
            survey.skip_requirements(
                f"Known vulnerabilities of {shown(url)}", "it does not come from an index"
            )
            if loose and not hashed:
                fix = "Add the commit's full hash after an @, or the archive's #sha256=."
                survey.add("unpinned-requirement", loose, place, f"{shown(url)} can change.", fix)
        return True
    if re.match(r"[./~$]|[\w.-]+/|.*\.(whl|tar\.gz|zip)\b", line):
        return True  # Something on this disk.
    try:
        wanted = Requirement(line)
    except InvalidRequirement:
        return False
    survey.needs.append(Need(canonicalize_name(wanted.name), wanted.specifier, place, loose))
    return True


def _check_indexes(survey: Survey, flags: Flags, place: Place) -> None:
    for url in flags.all(*_INDEXES, *_INCLUDES):
        check_download(survey, url, place)
    for host in flags.all("--trusted-host"):
        survey.add("tls-verification-off", "high", place, f"pip accepts any certificate from {shown(host)}.")


def _within(table: Any, *keys: str) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def _values(table: object) -> list[Any]:
    return list(table.values()) if isinstance(table, dict) else []


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
