"""Reads commands, from a script, a Dockerfile, a container's settings or a notebook."""

import contextlib
import os
import re
from pathlib import Path

from gradward._deploy.posture.containers.rules import check_engine
from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.launch import shell, transfers
from gradward._deploy.posture.launch.flags import Flags, count
from gradward._deploy.posture.launch.launchers import launch_of
from gradward._deploy.posture.launch.variables import check_variable, imply_launch
from gradward._deploy.posture.supply.requirements import check_install
from gradward._deploy.posture.survey import UNKNOWN, Setting, Survey
from gradward._deploy.posture.walk import Source, Unreadable

_BEFORE = {"export", "env", "declare", "local", "readonly", "exec", "sudo", "time", "nohup", "eval", "-x"}
_BEFORE |= {"if", "then", "elif", "else", "do", "while", "until", "!", "{"}
_INERT = {"echo", "printf", "grep", "pkill", "pgrep", "which", "command", "type", "for", "[", "[[", "test"}
_INERT |= {"cd", "cp", "mv", "rm", "ls", "mkdir", "cat", "sed", "ln", "touch", "chmod", "source", "."}

# What `gradward wireguard` writes for a host, in a file that is usually outside the project.
_WIREGUARD = {"GLOO_SOCKET_IFNAME": "gradward", "NCCL_SOCKET_IFNAME": "gradward", "NCCL_NET": "Socket"}
_WIREGUARD |= {"PET_NNODES": UNKNOWN, "PET_MASTER_ADDR": UNKNOWN}
_ENGINES = ("docker", "nvidia-docker", "podman", "nerdctl")
_TRUSTS = re.compile(r"(?:^|,)trust_remote_code=true\b", re.IGNORECASE)
_DEEPEST, _MOST_VARIABLES, _MOST_COMMANDS = 4, 1000, 20_000


class Script:
    """Commands that share their variables."""

    def __init__(self, survey: Survey, file: str, slurm: Flags | None = None) -> None:
        self._survey, self._file, self._slurm = survey, file, slurm or Flags([])
        self._launches, self._sourced = len(survey.launches), {file}
        self.variables = dict(survey.environment)

    def finish(self, share: bool = False) -> None:
        """With `share`, the channels' settings hold however the job is launched."""
        survey = self._survey
        if len(survey.launches) == self._launches:
            imply_launch(survey, self._file, self.variables, count(self._slurm.get("--nodes", "-N")))
        for name, setting in self.variables.items() if share else ():
            if name.startswith(("NCCL_", "GLOO_")):
                survey.environment[name] = setting

    def _find(self, name: str) -> Path | None:
        root, tail = self._survey.root, name.rpartition(f"{UNKNOWN}/")[2]
        paths = (Path(os.path.normpath(base / tail)) for base in ((root / self._file).parent, root))
        return next((each for each in paths if each.is_relative_to(root) and os.path.isfile(each)), None)

    def source(self, name: str, place: Place, depth: int = 0) -> None:
        """Takes the variables of another file in the project."""
        survey, path = self._survey, self._find(name)
        if path is None and name.endswith("/gradward.env"):
            self.variables |= {variable: Setting(value, place) for variable, value in _WIREGUARD.items()}
        elif path and (file := survey.name_of(path)) not in self._sourced and depth < _DEEPEST:
            self._sourced.add(file)
            survey.sourced.add(file)
            own, self._file = self._file, file
            with contextlib.suppress(Unreadable):  # It is reported when its own turn comes.
                self.read(Source(path, file, "shell").text(), 1, depth + 1)
            self._file = own

    def set(self, name: str, value: str, place: Place) -> None:
        name, setting = name[:200], Setting(value, place)
        if (
            name in self.variables
            or len(self.variables) < _MOST_VARIABLES
            or name.startswith(("NCCL", "GLOO"))
        ):
            self.variables[name] = setting
        check_variable(self._survey, name, setting)

    def read(self, text: str, line: int, depth: int = 0, within: Place | None = None) -> None:
        """`within` is the statement that holds the text, if its own lines are not the file's."""
        commands, _, unclosed = shell.split(text, line)
        if len(commands) > _MOST_COMMANDS:
            why = f"what follows its first {_MOST_COMMANDS:,} commands"
            self._survey.unreadable(self._file, why, commands[_MOST_COMMANDS].line)
        before: shell.Command | None = None
        for command in commands[:_MOST_COMMANDS]:
            place = within or Place(self._file, command.line, command.last)
            if fetch := transfers.executed(before, command):
                transfers.runs_download(self._survey, within or Place(self._file, fetch.line, command.last))
            for inner in transfers.substituted(command) if depth < _DEEPEST else ():
                self.read(inner, command.line, depth + 1, place)
            self.run(list(shell.expand(command.words, self.variables)), place, depth)
            before = command
        if unclosed is not None and depth:  # The text was only taken for shell, and may be something else.
            what = f"The rest of the command at {self._file}:{within.line if within else unclosed}"
            self._survey.skip(what, "a quote is never closed")
        elif unclosed is not None:
            self._survey.unreadable(self._file, "what follows a quote that is never closed", unclosed)

    def run(self, words: list[str], place: Place, depth: int = 0) -> None:
        start = next(
            (at for at, word in enumerate(words) if word not in _BEFORE and not shell.ASSIGNMENT.match(word)),
            len(words),
        )
        assignments, words = words[:start], words[start:]
        before = dict(self.variables) if words and assignments else self.variables
        for found in filter(None, map(shell.ASSIGNMENT.match, assignments)):
            earlier = self.variables.get(found[1]) if found[2] else None
            self.set(found[1], f"{earlier.value[:4096]} {found[3]}" if earlier else found[3], place)
        if words[1:] and (words[0] in ("source", ".") or (words[0] == "cat" and words[1].endswith(".env"))):
            self.source(words[1], place, depth)
            return
        if words[:1] == ["unset"]:
            before = {name: setting for name, setting in before.items() if name not in words}
        elif words and words[0].lstrip("@") not in _INERT:
            self._examine(words, place, depth)
        self.variables = before  # What precedes a command is set for it alone.

    def _examine(self, words: list[str], place: Place, depth: int) -> None:
        survey, flags = self._survey, Flags(words)
        names = {word.rpartition("/")[2] for word in words}
        if not names.isdisjoint((*_ENGINES, "mpirun", "mpiexec")):
            for found in filter(None, map(shell.ASSIGNMENT.match, flags.all("-e", "--env", "-x"))):
                self.set(found[1], found[3], place)
        for at in [at for at, word in enumerate(words, 1) if word.rpartition("/")[2] in _ENGINES][:1]:
            check_engine(survey, words[at:], place)
        if not names.isdisjoint(("sh", "bash", "ssh", "sbatch")) and depth < _DEEPEST:
            for inner in flags.all("-c", "-lc", "-ec", "-xc", "-exc", "-euc", "-euxc", "--wrap"):
                self.read(inner, place.line or 1, depth + 1, place)
        if re.fullmatch(r"(.*/)?python[\d.]*", words[0]) and words[1:2] in (["-c"], ["-"], []):
            survey.skip(f"The Python at {place.file}:{place.line}", "it is inside a shell command")
        transfers.check(survey, words, names, flags, place)
        trusts = {value.lower() for value in flags.all("--trust-remote-code")} - {"false", "0", "no"}
        if trusts or any(map(_TRUSTS.search, words)):
            survey.add("remote-code", "high", place, "--trust-remote-code runs a hub repository's code.")
        if any(re.fullmatch(r"pip[\d.]*", name) for name in names):
            if "install" in words:
                check_install(survey, words[words.index("install") + 1 :], place)
                for name in flags.all("-r", "--requirement"):
                    if path := self._find(name) or self._find(name.rpartition("/")[2]):  # As in an image.
                        survey.installed.append(path)
                    else:
                        what = f"The requirements at {place.file}:{place.line}"
                        survey.skip_requirements(what, "their file was not found")
        elif names.isdisjoint(("install", "add", "clone", "pull")) and (
            launch := launch_of(words, place, self.variables, self._slurm)
        ):
            survey.launches.append(launch)


def read_script(survey: Survey, source: Source, text: str) -> None:
    if source.path.name.lower().endswith("makefile"):
        text = _recipes(text)
    comments = shell.split(text)[1]
    survey.comments[source.name] = comments
    directives = [line.split("#")[1].split()[1:] for _, line, _ in comments if line.startswith("#SBATCH")]
    script = Script(survey, source.name, Flags([word for line in directives for word in line]))
    script.read(text, 1)
    script.finish()


def _recipes(text: str) -> str:
    """A Makefile's recipes and variables as shell, on the same lines."""
    lines, continued = [], False
    for line in text.split("\n"):
        if continued or line.startswith(("\t", "#")):
            lines.append(line if continued else line.lstrip("\t@-"))
        elif found := re.match(r"(?:export +)?(\w+) *[:?]?= *([^'\"\\#`]*)$", line):
            lines.append(f'{found[1]}="{found[2].strip()}"')
        else:
            lines.append("")
        continued = bool(lines[-1]) and line.endswith("\\")
    return "\n".join(lines)
