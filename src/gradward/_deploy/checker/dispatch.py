"""Hands each file to the reader for its kind, and reads the settings of trainers and servers."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from gradward._deploy.checker.addresses import check_download, is_unencrypted_data
from gradward._deploy.checker.config.docker import read_compose, read_dockerfile
from gradward._deploy.checker.config.keys import check_key_file
from gradward._deploy.checker.config.kubernetes import read_resources
from gradward._deploy.checker.config.launches import read_dotenv
from gradward._deploy.checker.config.requirements import (
    read_conda,
    read_pipenv_lock,
    read_requirements,
    read_setup_cfg,
    read_toml_requirements,
)
from gradward._deploy.checker.config.scripts import read_script
from gradward._deploy.checker.config.shell import parse_count
from gradward._deploy.checker.config.yaml_nodes import YamlNode, parse_documents
from gradward._deploy.checker.context import CheckContext, Comment, GuardConfig, Launch, Setting, in_tests
from gradward._deploy.checker.findings import Location
from gradward._deploy.checker.python.project import Project
from gradward._deploy.checker.python.training import ModuleSummary
from gradward._deploy.checker.sources import SourceFile, UnreadableError, source_of

_BEFORE_PYTHON = ("dotenv", "requirements", "toml", "setup", "pipenv", "other_requirements", "yaml")
_AFTER_PYTHON = ("dockerfile", "shell", "key")
_READERS = {
    "dotenv": read_dotenv,
    "dockerfile": read_dockerfile,
    "shell": read_script,
    "setup": read_setup_cfg,
    "pipenv": read_pipenv_lock,
}
_DEPLOYMENT_KEYS = re.compile(
    r"""(?:^[ \t"']*+(?:services|distributed_type|dependencies|images|containers)|apiVersion)["' ]*:""",
    re.MULTILINE,
)
_TRUSTS_REMOTE_CODE = re.compile(r"[ \t-]*+trust_remote_code: *(true|yes)\b", re.IGNORECASE)
_ADDRESS = re.compile(r"""[ \t-]*+(?:[\w.-]++: *+)?["']?((?:http|ftp)://[^\s"']++)""")
_TOML = re.compile(r"pyproject\.toml|pylock.*\.toml|.*\.lock|pipfile", re.IGNORECASE)
# Some templates are valid YAML too, with a mapping where a value is to come.
_TEMPLATE = re.compile(r"^[ \t-]*+(?:[\w./-]++: *)?\{[{%]|\{\{-? *\.(?:Values|Release)", re.MULTILINE)
_MOST_KEY_FILES = 100
_RENDER = "Render it, as with `helm template`, and check the result. Then suppress this with a reason."


class FileDispatcher:
    """Reads every file once, in an order in which later readers can use what earlier ones found."""

    def __init__(self, context: CheckContext, now: datetime) -> None:
        self._context, self._now = context, now
        self._resources: list[YamlNode] = []
        self._seen: set[str] = set()

    def read(self, sources: Iterable[SourceFile]) -> dict[str, ModuleSummary]:
        """Returns a summary of each Python module, by its file's name."""
        context, sources = self._context, list(sources)
        for kind in _BEFORE_PYTHON:
            self._read_files(source for source in sources if source.kind == kind)
        project = Project(context, (source for source in sources if source.kind in ("python", "notebook")))
        project.read()
        for kind in _AFTER_PYTHON:
            self._read_files(source for source in sources if source.kind == kind)
        read_resources(context, self._resources)
        self._read_files(self._requirement_files(context.requirement_files))
        self._read_named_keys()
        return project.summaries

    def _requirement_files(self, paths: Iterable[Path]) -> Iterator[SourceFile]:
        for path in paths:
            if path.is_relative_to(self._context.root):
                yield SourceFile(path, self._context.name_of(path), "requirements")
            else:
                fix = "Check a folder that holds it too, or suppress this with a reason."
                self._context.unreadable(
                    path.as_posix(), "these requirements are outside the folder", fix=fix
                )

    def _read_named_keys(self) -> None:
        """Check the keys and certificates that settings name, also outside the checked folder."""
        context = self._context
        for named in dict.fromkeys(context.key_paths):
            if not os.path.exists(named):
                context.skip(
                    f"The keys and certificates at {context.name_of(named)}", "they are not on this machine"
                )
                continue
            paths = sorted(named.glob("*")) if named.is_dir() else [named]
            if paths[_MOST_KEY_FILES:]:
                context.skip(f"The rest of {context.name_of(named)}", f"it has over {_MOST_KEY_FILES} files")
            found = (source_of(context, path, guess=True) for path in paths[:_MOST_KEY_FILES])
            self._read_files(source for source in found if source and source.kind == "key")

    def _read_files(self, sources: Iterable[SourceFile]) -> None:
        queue = list(sources)
        for source in queue:
            if source.name in self._seen:
                continue
            self._seen.add(source.name)
            try:
                if self._read_file(source, queue):
                    self._context.examined.add(source.name)
            except UnreadableError as why:
                if source.path.suffix == ".conf":  # Few of these hold a key.
                    self._context.skip(source.name, str(why))
                else:
                    self._context.unreadable(source.name, str(why), why.line)
            except RecursionError:
                self._context.unreadable(source.name, "it is nested too deeply")

    def _read_file(self, source: SourceFile, queue: list[SourceFile]) -> bool:
        """Returns whether the file turned out to concern a job."""
        context = self._context
        if source.kind == "key":
            return check_key_file(context, source, self._now)
        if source.kind == "other_requirements":
            context.skip_requirements(f"The requirements in {source.name}", "that format is not read")
            return False
        text = source.text()
        if "gradward:" in text.lower():
            context.comments[source.name] = list(_hash_comments(text))
        if source.kind == "yaml":
            return self._read_yaml(source, text)
        if source.kind == "toml":
            return self._read_toml(source, text)
        if source.kind == "requirements":
            queue += self._requirement_files(read_requirements(context, source, text))
        else:
            _READERS[source.kind](context, source, text)
        return True

    def _read_yaml(self, source: SourceFile, text: str) -> bool:
        context = self._context
        before = len(context.findings)
        _read_settings(context, source.name, text)
        if not _DEPLOYMENT_KEYS.search(text):
            return len(context.findings) > before
        if source.path.suffix == ".json":  # Which is YAML too, but for its tabs.
            text = text.replace("\t", " ")
        if _TEMPLATE.search(text):
            _read_template(context, source.name, text)
            return False
        for document in parse_documents(text, source.name):
            if document["kind"] or (document["images"] and "kustomization" in source.path.name):
                self._resources.append(document)
            elif document["services"].fields():
                read_compose(context, document)
            elif document["distributed_type"].text not in ("", "NO"):
                context.launches.append(_accelerate_launch(document))
            elif any(document["dependencies"]) and (
                document["channels"] or re.search("env|conda", source.path.name)
            ):
                read_conda(context, source, document)
        return True

    def _read_toml(self, source: SourceFile, text: str) -> bool:
        listing = _TOML.fullmatch(source.path.name)
        if not listing and not (re.search(r"^[ \t]*workers[ \t]*=", text, re.MULTILINE) and "tls" in text):
            return False
        try:
            values = tomllib.loads(text)
        except ValueError as error:
            raise UnreadableError(f"it is not valid TOML: {error}") from None
        if listing:
            read_toml_requirements(self._context, source, text, values)
        elif not in_tests(source.name):
            _read_server(self._context, source, text, values)
        return True


def _hash_comments(text: str) -> Iterator[Comment]:
    for number, line in enumerate(text.split("\n"), 1):
        if found := re.search(r"(?:^|\s)#.*", line):
            yield Comment(number, found[0], line.lstrip()[0] == "#")


def _read_settings(context: CheckContext, file: str, text: str) -> None:
    """Check the lines that mean the same in any YAML file, such as a trainer's configuration."""
    for number, line in enumerate(text.split("\n"), 1):
        location = Location(file, number)
        if _TRUSTS_REMOTE_CODE.match(line):
            context.add("remote-code", "high", location, "This setting runs a hub repository's code.")
        elif (found := _ADDRESS.match(line)) and is_unencrypted_data(found[1]):
            check_download(context, found[1], location)


def _read_template(context: CheckContext, file: str, text: str) -> None:
    """Check the fixed lines of a Helm or Jinja template, which hold whatever it is rendered with."""
    context.unreadable(file, "it is a template, and only its fixed lines were read", fix=_RENDER)
    for number, line in enumerate(text.split("\n"), 1):
        if found := re.fullmatch(r"\s*(privileged|hostNetwork): *true\s*(#.*)?", line):
            name = "privileged" if found[1] == "privileged" else "host-network"
            context.add(name, "high", Location(file, number), f"The template sets {found[1]}.")


def _accelerate_launch(document: YamlNode) -> Launch:
    machines, host = document["num_machines"], document["main_process_ip"]
    store = Setting(host.text, host.location) if host else None
    return Launch(
        machines.location,
        parse_count(machines.text) or 1,
        None,
        parse_count(document["num_processes"].text),
        store=store,
    )


def _read_server(context: CheckContext, source: SourceFile, text: str, values: Mapping[str, Any]) -> None:
    """Read the guard's settings and the key paths of a job.toml. `gradward serve` checks the rest."""

    def table(name: str) -> dict[str, Any]:
        return found if isinstance(found := values.get(name), dict) else {}

    def location(key: str) -> Location:
        found = re.search(rf"^[ \t]*(guard\.)?{key}\s*=", text, re.MULTILINE)
        return Location(source.name, text.count("\n", 0, found.start()) + 1 if found else None)

    if not table("tls") or "model" not in values:
        return
    guard, workers = table("guard"), values.get("workers")
    n = len(workers) if isinstance(workers, list) else parse_count(workers)
    at = location("rule" if "rule" in guard else "workers")
    rule = str(guard.get("rule", "auto"))
    quorum, size = parse_count(values.get("quorum")), parse_count(values.get("secure_groups"))
    context.guards.append(GuardConfig(at, "server", rule, guard.get("f"), n, quorum, group_size=size))
    if guard.get("action") == "watch":
        context.add(
            "guard-off", "high", location("action"), 'With action = "watch", bad gradients count in full.'
        )
    for section, key in ("tls", "credentials"), ("tls", "authority"), ("checkpoints", "key"):
        if isinstance(named := table(section).get(key), str):
            context.key_paths.append(source.path.parent / named)
