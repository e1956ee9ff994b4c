"""Hands each file to its reader, in an order in which the later ones can use what the earlier found."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from gradward._deploy.posture import yaml_nodes
from gradward._deploy.posture.addresses import check_download, is_plain_data
from gradward._deploy.posture.code.project import Project
from gradward._deploy.posture.containers.compose import read_compose
from gradward._deploy.posture.containers.dockerfile import read_dockerfile
from gradward._deploy.posture.containers.kubernetes import read_resources
from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.keys import check_secret
from gradward._deploy.posture.launch.commands import read_script
from gradward._deploy.posture.launch.flags import count
from gradward._deploy.posture.launch.variables import read_dotenv
from gradward._deploy.posture.supply import requirements
from gradward._deploy.posture.survey import Defence, Launch, Setting, Survey, in_tests
from gradward._deploy.posture.walk import Source, Unreadable, source_of
from gradward._deploy.posture.yaml_nodes import Node

_FIRST = ("dotenv", "requirements", "toml", "setup", "pipenv", "other_requirements", "yaml")
_THEN = ("dockerfile", "shell", "key")
_READERS = {
    "dotenv": read_dotenv,
    "dockerfile": read_dockerfile,
    "shell": read_script,
    "setup": requirements.read_setup,
    "pipenv": requirements.read_pipenv_lock,
}
_OURS = re.compile(
    r"""(?:^[ \t"']*+(?:services|distributed_type|dependencies|images|containers)|apiVersion)["' ]*:""",
    re.MULTILINE,
)
_TRUSTS = re.compile(r"[ \t-]*+trust_remote_code: *(true|yes)\b", re.IGNORECASE)
_ADDRESS = re.compile(r"""[ \t-]*+(?:[\w.-]++: *+)?["']?((?:http|ftp)://[^\s"']++)""")
_TOML = re.compile(r"pyproject\.toml|pylock.*\.toml|.*\.lock|pipfile", re.IGNORECASE)
# Some templates are valid YAML too, with a mapping where a value is to come.
_TEMPLATE = re.compile(r"^[ \t-]*+(?:[\w./-]++: *)?\{[{%]|\{\{-? *\.(?:Values|Release)", re.MULTILINE)
_MOST_SECRETS = 100
_RENDER = "Render it, as with `helm template`, and check the result. Then suppress this with a reason."


class Reader:
    def __init__(self, survey: Survey, now: datetime) -> None:
        self._survey, self._now = survey, now
        self._resources: list[Node] = []
        self._seen: set[str] = set()

    def read(self, sources: Iterable[Source]) -> Project:
        survey, sources = self._survey, list(sources)
        for kind in _FIRST:
            self._each(source for source in sources if source.kind == kind)
        project = Project(survey, (source for source in sources if source.kind in ("python", "notebook")))
        project.read()
        for kind in _THEN:
            self._each(source for source in sources if source.kind == kind)
        read_resources(survey, self._resources)
        self._each(self._lists(survey.installed))
        self.read_secrets()
        return project

    def _lists(self, paths: Iterable[Path]) -> Iterator[Source]:
        for path in paths:
            if path.is_relative_to(self._survey.root):
                yield Source(path, self._survey.name_of(path), "requirements")
            else:
                fix = "Check a folder that holds it too, or suppress this with a reason."
                self._survey.unreadable(path.as_posix(), "these requirements are outside the folder", fix=fix)

    def read_secrets(self) -> None:
        """Those that settings name, wherever they are."""
        survey = self._survey
        for named in dict.fromkeys(survey.secrets):
            if not os.path.exists(named):
                survey.skip(
                    f"The keys and certificates at {survey.name_of(named)}", "they are not on this machine"
                )
                continue
            paths = sorted(named.glob("*")) if named.is_dir() else [named]
            if paths[_MOST_SECRETS:]:
                survey.skip(f"The rest of {survey.name_of(named)}", f"it has over {_MOST_SECRETS} files")
            found = (source_of(survey, path, guess=True) for path in paths[:_MOST_SECRETS])
            self._each(source for source in found if source and source.kind == "key")

    def _each(self, sources: Iterable[Source]) -> None:
        queue = list(sources)
        for source in queue:
            if source.name in self._seen:
                continue
            self._seen.add(source.name)
            try:
                if self._one(source, queue):
                    self._survey.examined.add(source.name)
            except Unreadable as why:
                if source.path.suffix == ".conf":  # Few of these hold a key.
                    self._survey.skip(source.name, str(why))
                else:
                    self._survey.unreadable(source.name, str(why), why.line)
            except RecursionError:
                self._survey.unreadable(source.name, "it is nested too deeply")

    def _one(self, source: Source, queue: list[Source]) -> bool:
        """Whether it turned out to concern a job."""
        survey = self._survey
        if source.kind == "key":
            return check_secret(survey, source, self._now)
        if source.kind == "other_requirements":
            survey.skip_requirements(f"The requirements in {source.name}", "that format is not read")
            return False
        text = source.text()
        if "gradward:" in text.lower():
            lines = enumerate(text.split("\n"), 1)
            comments = ((number, re.search(r"(?:^|\s)#.*", line), line) for number, line in lines)
            survey.comments[source.name] = [
                (n, c[0], line.lstrip()[0] == "#") for n, c, line in comments if c
            ]
        if source.kind == "yaml":
            return self._yaml(source, text)
        if source.kind == "toml":
            return self._toml(source, text)
        if source.kind == "requirements":
            queue += self._lists(requirements.read_requirements(survey, source, text))
        else:
            _READERS[source.kind](survey, source, text)
        return True

    def _yaml(self, source: Source, text: str) -> bool:
        survey = self._survey
        before = len(survey.findings)
        _read_settings(survey, source.name, text)
        if not _OURS.search(text):
            return len(survey.findings) > before
        if source.path.suffix == ".json":  # Which is YAML too, but for its tabs.
            text = text.replace("\t", " ")
        if _TEMPLATE.search(text):
            _read_template(survey, source.name, text)
            return False
        for document in yaml_nodes.documents(text, source.name):
            if document["kind"] or (document["images"] and "kustomization" in source.path.name):
                self._resources.append(document)
            elif document["services"].fields():
                read_compose(survey, document)
            elif document["distributed_type"].text not in ("", "NO"):
                survey.launches.append(_accelerate(document))
            elif any(document["dependencies"]) and (
                document["channels"] or re.search("env|conda", source.path.name)
            ):
                requirements.read_conda(survey, source, document)
        return True

    def _toml(self, source: Source, text: str) -> bool:
        listing = _TOML.fullmatch(source.path.name)
        if not listing and not (re.search(r"^[ \t]*workers[ \t]*=", text, re.MULTILINE) and "tls" in text):
            return False
        try:
            values = tomllib.loads(text)
        except ValueError as error:
            raise Unreadable(f"it is not valid TOML: {error}") from None
        if listing:
            requirements.read_project(self._survey, source, text, values)
        elif not in_tests(source.name):
            _read_server(self._survey, source, text, values)
        return True


def _read_settings(survey: Survey, file: str, text: str) -> None:
    """Lines that mean the same in any YAML file, such as a trainer's configuration."""
    for number, line in enumerate(text.split("\n"), 1):
        place = Place(file, number)
        if _TRUSTS.match(line):
            survey.add("remote-code", "high", place, "This setting runs a hub repository's code.")
        elif (found := _ADDRESS.match(line)) and is_plain_data(found[1]):
            check_download(survey, found[1], place)


def _read_template(survey: Survey, file: str, text: str) -> None:
    """What a template spells out is so whatever its values are, if that part is rendered at all."""
    survey.unreadable(file, "it is a template, and only its fixed lines were read", fix=_RENDER)
    for number, line in enumerate(text.split("\n"), 1):
        if found := re.fullmatch(r"\s*(privileged|hostNetwork): *true\s*(#.*)?", line):
            name = "privileged" if found[1] == "privileged" else "host-network"
            survey.add(name, "high", Place(file, number), f"The template sets {found[1]}.")


def _accelerate(document: Node) -> Launch:
    machines, host = document["num_machines"], document["main_process_ip"]
    store = Setting(host.text, host.place) if host else None
    return Launch(
        machines.place, count(machines.text) or 1, None, count(document["num_processes"].text), store=store
    )


def _read_server(survey: Survey, source: Source, text: str, values: Mapping[str, Any]) -> None:
    """A job.toml. `gradward serve` checks the rest of it."""

    def table(name: str) -> dict[str, Any]:
        return found if isinstance(found := values.get(name), dict) else {}

    def place(key: str) -> Place:
        found = re.search(rf"^[ \t]*(guard\.)?{key}\s*=", text, re.MULTILINE)
        return Place(source.name, text.count("\n", 0, found.start()) + 1 if found else None)

    if not table("tls") or "model" not in values:
        return
    guard, workers = table("guard"), values.get("workers")
    n = len(workers) if isinstance(workers, list) else count(workers)
    at = place("rule" if "rule" in guard else "workers")
    rule = str(guard.get("rule", "auto"))
    quorum, size = count(values.get("quorum")), count(values.get("secure_groups"))
    survey.defences.append(Defence(at, "server", rule, guard.get("f"), n, quorum, group_size=size))
    if guard.get("action") == "watch":
        survey.add(
            "guard-off", "high", place("action"), 'With action = "watch", bad gradients count in full.'
        )
    for named in (
        table("tls").get("credentials"),
        table("tls").get("authority"),
        table("checkpoints").get("key"),
    ):
        if isinstance(named, str):
            survey.secrets.append(source.path.parent / named)
