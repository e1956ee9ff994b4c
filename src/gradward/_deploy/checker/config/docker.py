"""Checks Dockerfiles and Compose files."""

import json
import re
from collections.abc import Iterator

from gradward._deploy.checker.addresses import check_download
from gradward._deploy.checker.config.container_rules import (
    check_capability,
    check_image,
    check_mount,
    check_port,
    is_root,
    report_host_network,
    report_privileged,
    report_root,
)
from gradward._deploy.checker.config.scripts import ShellInterpreter
from gradward._deploy.checker.config.shell import expand, split_commands, substitute
from gradward._deploy.checker.config.yaml_nodes import YamlNode
from gradward._deploy.checker.context import CheckContext, Setting, shortened
from gradward._deploy.checker.findings import Location
from gradward._deploy.checker.sources import SourceFile, UnreadableError

_DOCKERFILE_FIX = "End the last stage with a line such as `USER 10001`."

_COMPOSE_FIX = 'Give the service a line such as `user: "10001:10001"`.'


def read_dockerfile(context: CheckContext, source: SourceFile, text: str) -> None:
    script, stage, start = ShellInterpreter(context, source.name), "", None
    users: dict[str, Setting | None] = {}
    command: dict[str, tuple[list[str], Location]] = {}
    for keyword, rest, location in _instructions(source.name, text):
        words = [word for word in _words(rest, script) if not word.startswith("--")]
        if keyword == "FROM" and words:
            _run_entrypoint(script, command)
            base, start = words[0].lower(), location
            if base not in users:
                check_image(context, words[0], location)
            inherited = users.get(base, Setting("nonroot", location) if "nonroot" in base else None)
            stage = words[2].lower() if len(words) > 2 else f" {len(users)}"
            users[stage] = inherited
        elif keyword == "USER" and words:
            users[stage] = Setting(words[0], location)
        elif keyword == "ENV" and words and "=" not in words[0]:
            script.set(words[0], " ".join(words[1:]), location)
        elif keyword in ("ENV", "ARG"):
            script.run([word for word in words if "=" in word], location)
        elif keyword == "ADD":
            for word in words:
                check_download(context, word, location, hashed="--checksum" in rest)
        elif keyword == "COPY" and (other := re.search(r"--from=([^\s/:=]*+[/:]\S*)", rest)):
            check_image(context, substitute(other[1], script.variables), location)
        elif keyword in ("RUN", "CMD", "ENTRYPOINT"):
            if (given := _exec_form(rest)) is None:
                script.read(re.sub(r"^(--\S+\s+)+", "", rest), location.line or 1, 1, location)
            elif keyword == "RUN":
                script.run(given, location)
            else:
                command[keyword] = given, location
    _run_entrypoint(script, command)
    if start is None:
        raise UnreadableError("it has no FROM line")
    if (user := users[stage]) is None:
        context.add(
            "root-user",
            "medium",
            start,
            "With no USER, the image runs as its base does: as root.",
            _DOCKERFILE_FIX,
        )
    elif is_root(user.value):
        report_root(context, "The image", user.location, _DOCKERFILE_FIX)
    script.finish(share=True)


def _run_entrypoint(script: ShellInterpreter, command: dict[str, tuple[list[str], Location]]) -> None:
    """A stage's ENTRYPOINT and CMD are one command."""
    if parts := [command.pop(keyword) for keyword in ("ENTRYPOINT", "CMD") if keyword in command]:
        _, location = max(parts, key=lambda part: len(part[0]))
        script.run([word for words, _ in parts for word in words], location)


def _words(rest: str, script: ShellInterpreter) -> list[str]:
    words = [word for command in split_commands(rest)[0] for word in command.words]
    return list(expand(words, script.variables))


def _exec_form(rest: str) -> list[str] | None:
    try:
        given = json.loads(rest) if rest.startswith("[") else None
    except ValueError:
        return None
    return given and [str(word) for word in given]


def _instructions(file: str, text: str) -> Iterator[tuple[str, str, Location]]:
    lines = enumerate(text.split("\n"), 1)
    for first, line in lines:
        if not (line := line.strip()) or line.startswith("#"):
            continue
        last, parts = first, [line]
        while parts[-1].endswith("\\") and (following := next(lines, None)):
            last, more = following[0], following[1].strip()
            if more and not more.startswith("#"):
                parts[-1:] = parts[-1][:-1], more
        keyword, _, rest = " ".join(parts).replace("\t", " ").partition(" ")
        if here := re.search(r"(?<!<)<<-?['\"]?([A-Za-z_]\w*)['\"]?", rest):
            body = []
            while (following := next(lines, None)) and following[1].strip() != here[1]:
                last = following[0]
                body.append(following[1])
            is_shell = rest.strip() == here[0] or re.search(r"\b(ba)?sh\b", rest)
            rest = "\n".join(body) if is_shell else rest[: here.start()]
        yield keyword.upper(), rest.strip(), Location(file, first, last)


def read_compose(context: CheckContext, document: YamlNode) -> None:
    services = document["services"].fields()
    built = {service["image"].text for service in services.values() if service["build"]}

    def value(node: YamlNode) -> str:
        return substitute(node.text, context.environment)

    for name, service in services.items():
        # An image that is built here is judged by its Dockerfile.
        pulled = service["image"] and service["image"].text not in built
        if pulled:
            check_image(context, value(service["image"]), service["image"].location)
        if is_root(value(service["user"])):
            report_root(context, shortened(name), service["user"].location, _COMPOSE_FIX)
        elif pulled and not service["user"] and not service["extends"]:
            report_root(context, shortened(name), service.location, _COMPOSE_FIX, no_user=True)
        if value(service["privileged"]).lower() in ("true", "yes", "on"):
            report_privileged(context, "Privileged mode", service["privileged"].location)
        if value(service["pid"]) == "host":
            report_privileged(context, "Sharing the host's processes", service["pid"].location)
        if value(service["network_mode"]).lower() == "host":
            report_host_network(context, service["network_mode"].location)
        for capability in service["cap_add"]:
            check_capability(context, capability.text, capability.location)
        for volume in service["volumes"]:
            check_mount(context, volume["source"].text or volume.text.partition(":")[0], volume.location)
        for port in service["ports"]:
            check_port(context, value(port) or f"{port['host_ip'].text}:{port['target'].text}", port.location)

        script = ShellInterpreter(context, service.location.file or "")
        for file in [*service["env_file"]] or [service["env_file"]]:
            script.source(file.text or file["path"].text, file.location)
        for key, node in service["environment"].fields().items():
            if node:
                script.set(key, value(node), node.location)
        for node in service["environment"]:
            if "=" in node.text:
                script.set(*value(node).partition("=")[::2], node.location)
        read_command(script, service["entrypoint"], service["command"])
        script.finish()


def read_command(script: ShellInterpreter, *parts: YamlNode) -> None:
    """Each part is a list of words or a line of shell, and together they are one command."""
    plain = []
    for node in (word for part in parts for word in [*part] or [part] if word.text):
        if " " in node.text and not node.text.startswith("-"):
            script.read(node.text.replace("$$", "$"), node.first_line, depth=1)
        else:
            plain.append(node)
    if plain:
        location = next(part.location for part in parts if part)
        last = Location(location.file, location.line, max(word.location.line or 1 for word in plain))
        script.run([word for node in plain for word in substitute(node.text, script.variables).split()], last)
