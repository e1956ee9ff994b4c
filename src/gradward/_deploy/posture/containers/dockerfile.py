"""Dockerfiles."""

import json
import re
from collections.abc import Iterator

from gradward._deploy.posture.addresses import check_download
from gradward._deploy.posture.containers.rules import check_image, is_root
from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.launch import shell
from gradward._deploy.posture.launch.commands import Script
from gradward._deploy.posture.survey import Setting, Survey
from gradward._deploy.posture.walk import Source, Unreadable

_FIX = "End the last stage with a line such as `USER 10001`."


def read_dockerfile(survey: Survey, source: Source, text: str) -> None:
    script, stage, start = Script(survey, source.name), "", None
    users: dict[str, Setting | None] = {}
    command: dict[str, tuple[list[str], Place]] = {}
    for keyword, rest, place in _instructions(source.name, text):
        words = [word for word in _words(rest, script) if not word.startswith("--")]
        if keyword == "FROM" and words:
            _start(script, command)
            base, start = words[0].lower(), place
            if base not in users:
                check_image(survey, words[0], place)
            inherited = users.get(base, Setting("nonroot", place) if "nonroot" in base else None)
            stage = words[2].lower() if len(words) > 2 else f" {len(users)}"
            users[stage] = inherited
        elif keyword == "USER" and words:
            users[stage] = Setting(words[0], place)
        elif keyword == "ENV" and words and "=" not in words[0]:
            script.set(words[0], " ".join(words[1:]), place)
        elif keyword in ("ENV", "ARG"):
            script.run([word for word in words if "=" in word], place)
        elif keyword == "ADD":
            for word in words:
                check_download(survey, word, place, hashed="--checksum" in rest)
        elif keyword == "COPY" and (other := re.search(r"--from=([^\s/:=]*+[/:]\S*)", rest)):
            check_image(survey, shell.substitute(other[1], script.variables), place)
        elif keyword in ("RUN", "CMD", "ENTRYPOINT"):
            if (given := _exec_form(rest)) is None:
                script.read(re.sub(r"^(--\S+\s+)+", "", rest), place.line or 1, 1, place)
            elif keyword == "RUN":
                script.run(given, place)
            else:
                command[keyword] = given, place
    _start(script, command)
    if start is None:
        raise Unreadable("it has no FROM line")
    if (user := users[stage]) is None:
        survey.add(
            "root-user", "medium", start, "With no USER, the image runs as its base does: as root.", _FIX
        )
    elif is_root(user.value):
        survey.add("root-user", "medium", user.place, "The image runs as root.", _FIX)
    script.finish(share=True)


def _start(script: Script, command: dict[str, tuple[list[str], Place]]) -> None:
    """A stage's ENTRYPOINT and CMD are one command."""
    if parts := [command.pop(keyword) for keyword in ("ENTRYPOINT", "CMD") if keyword in command]:
        _, place = max(parts, key=lambda part: len(part[0]))
        script.run([word for words, _ in parts for word in words], place)


def _words(rest: str, script: Script) -> list[str]:
    words = [word for command in shell.split(rest)[0] for word in command.words]
    return list(shell.expand(words, script.variables))


def _exec_form(rest: str) -> list[str] | None:
    try:
        given = json.loads(rest) if rest.startswith("[") else None
    except ValueError:
        return None
    return given and [str(word) for word in given]


def _instructions(file: str, text: str) -> Iterator[tuple[str, str, Place]]:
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
        yield keyword.upper(), rest.strip(), Place(file, first, last)
