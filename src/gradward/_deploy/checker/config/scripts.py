"""Checks shell commands, from a script, a Dockerfile, a container's settings or a notebook."""

import contextlib
import re
from itertools import pairwise
from pathlib import Path

from gradward._deploy.checker.addresses import check_download, is_unencrypted_data
from gradward._deploy.checker.config.container_rules import check_docker_command
from gradward._deploy.checker.config.launches import check_variable, imply_launch, launch_of
from gradward._deploy.checker.config.requirements import check_pip_install
from gradward._deploy.checker.config.shell import (
    ASSIGNMENT,
    Command,
    Flags,
    expand,
    parse_count,
    split_commands,
)
from gradward._deploy.checker.context import UNKNOWN, CheckContext, Setting
from gradward._deploy.checker.findings import Location
from gradward._deploy.checker.sources import SourceFile, UnreadableError

_PREFIXES = {"export", "env", "declare", "local", "readonly", "exec", "sudo", "time", "nohup", "eval", "-x"}
_PREFIXES |= {"if", "then", "elif", "else", "do", "while", "until", "!", "{"}
_INERT = {"echo", "printf", "grep", "pkill", "pgrep", "which", "command", "type", "for", "[", "[[", "test"}
_INERT |= {"cd", "cp", "mv", "rm", "ls", "mkdir", "cat", "sed", "ln", "touch", "chmod", "source", "."}

# What `gradward wireguard` writes for a host, in a file that is usually outside the project.
_WIREGUARD = {"GLOO_SOCKET_IFNAME": "gradward", "NCCL_SOCKET_IFNAME": "gradward", "NCCL_NET": "Socket"}
_WIREGUARD |= {"PET_NNODES": UNKNOWN, "PET_MASTER_ADDR": UNKNOWN}
_ENGINES = ("docker", "nvidia-docker", "podman", "nerdctl")
_TRUSTS_REMOTE_CODE = re.compile(r"(?:^|,)trust_remote_code=true\b", re.IGNORECASE)
_DEEPEST, _MOST_VARIABLES, _MOST_COMMANDS = 4, 1000, 20_000

_PROBE = re.compile(r"/(healthz?|ready|readyz|livez|ping|metrics)/?$")
_START = r"(sudo (-\S+ )*)?(\w+=\S* )*(\S*/)?"
_FETCHES = re.compile(rf"{_START}(curl|wget) ")
_RUNS_INPUT = re.compile(rf"{_START}((ba|z)?sh( -.*)?|python[\d.]*( -( .*)?)?)")
_RUNS_NEXT = re.compile(rf"{_START}((ba|z)?sh|source) <")  # The `(` that follows ends the command.
_RUNS_OUTPUT = re.compile(rf'{_START}((ba|z)?sh -c|eval) "?\$\((curl|wget) ')
_SUBSTITUTED = re.compile(r"\$\(((?:curl|wget) [^()]*+)\)")
_LONGEST_COMMAND = 200


class ShellInterpreter:
    """Checks a sequence of shell commands and tracks the variables that they set, without running any."""

    def __init__(self, context: CheckContext, file: str, slurm: Flags | None = None) -> None:
        self._context, self._file, self._slurm = context, file, slurm or Flags([])
        self._launches, self._sourced = len(context.launches), {file}
        self.variables = dict(context.environment)

    def finish(self, share: bool = False) -> None:
        """End the sequence. With `share`, its NCCL and Gloo variables apply to every launch of the job."""
        context = self._context
        if len(context.launches) == self._launches:
            imply_launch(context, self._file, self.variables, parse_count(self._slurm.get("--nodes", "-N")))
        for name, setting in self.variables.items() if share else ():
            if name.startswith(("NCCL_", "GLOO_")):
                context.environment[name] = setting

    def _find(self, name: str) -> Path | None:
        return self._context.find_file(name.rpartition(f"{UNKNOWN}/")[2], self._file)

    def source(self, name: str, location: Location, depth: int = 0) -> None:
        """Handle `source NAME`: read the variables of another file in the project."""
        context, path = self._context, self._find(name)
        if path is None and name.endswith("/gradward.env"):
            self.variables |= {variable: Setting(value, location) for variable, value in _WIREGUARD.items()}
        elif path and (file := context.name_of(path)) not in self._sourced and depth < _DEEPEST:
            self._sourced.add(file)
            context.sourced.add(file)
            own, self._file = self._file, file
            with contextlib.suppress(UnreadableError):  # Reported when that file itself is checked.
                self.read(SourceFile(path, file, "shell").text(), 1, depth + 1)
            self._file = own

    def set(self, name: str, value: str, location: Location) -> None:
        name, setting = name[:200], Setting(value, location)
        if (
            name in self.variables
            or len(self.variables) < _MOST_VARIABLES
            or name.startswith(("NCCL", "GLOO"))
        ):
            self.variables[name] = setting
        check_variable(self._context, name, setting)

    def read(self, text: str, line: int, depth: int = 0, within: Location | None = None) -> None:
        """Check shell text that starts at `line`, or that is embedded in the statement at `within`."""
        commands, _, unclosed = split_commands(text, line)
        if len(commands) > _MOST_COMMANDS:
            why = f"what follows its first {_MOST_COMMANDS:,} commands"
            self._context.unreadable(self._file, why, commands[_MOST_COMMANDS].line)
        before: Command | None = None
        for command in commands[:_MOST_COMMANDS]:
            location = within or Location(self._file, command.line, command.last)
            if fetch := _piped_download(before, command):
                _report_piped_download(
                    self._context, within or Location(self._file, fetch.line, command.last)
                )
            for inner in _substituted_downloads(command) if depth < _DEEPEST else ():
                self.read(inner, command.line, depth + 1, location)
            self.run(list(expand(command.words, self.variables)), location, depth)
            before = command
        if unclosed is not None and depth:  # The text was only taken for shell, and may be something else.
            what = f"The rest of the command at {self._file}:{within.line if within else unclosed}"
            self._context.skip(what, "a quote is never closed")
        elif unclosed is not None:
            self._context.unreadable(self._file, "what follows a quote that is never closed", unclosed)

    def run(self, words: list[str], location: Location, depth: int = 0) -> None:
        """Check one command whose words are already expanded."""
        start = next(
            (at for at, word in enumerate(words) if word not in _PREFIXES and not ASSIGNMENT.match(word)),
            len(words),
        )
        assignments, words = words[:start], words[start:]
        before = dict(self.variables) if words and assignments else self.variables
        for found in filter(None, map(ASSIGNMENT.match, assignments)):
            earlier = self.variables.get(found[1]) if found[2] else None
            self.set(found[1], f"{earlier.value[:4096]} {found[3]}" if earlier else found[3], location)
        if words[1:] and (words[0] in ("source", ".") or (words[0] == "cat" and words[1].endswith(".env"))):
            self.source(words[1], location, depth)
            return
        if words[:1] == ["unset"]:
            before = {name: setting for name, setting in before.items() if name not in words}
        elif words and words[0].lstrip("@") not in _INERT:
            self._check_command(words, location, depth)
        self.variables = before  # As in `A=1 command`, which sets A for that command alone.

    def _check_command(self, words: list[str], location: Location, depth: int) -> None:
        context, flags = self._context, Flags(words)
        names = {word.rpartition("/")[2] for word in words}
        if not names.isdisjoint((*_ENGINES, "mpirun", "mpiexec")):
            for found in filter(None, map(ASSIGNMENT.match, flags.all("-e", "--env", "-x"))):
                self.set(found[1], found[3], location)
        for at in [at for at, word in enumerate(words, 1) if word.rpartition("/")[2] in _ENGINES][:1]:
            check_docker_command(context, words[at:], location)
        if not names.isdisjoint(("sh", "bash", "ssh", "sbatch")) and depth < _DEEPEST:
            for inner in flags.all("-c", "-lc", "-ec", "-xc", "-exc", "-euc", "-euxc", "--wrap"):
                self.read(inner, location.line or 1, depth + 1, location)
        if re.fullmatch(r"(.*/)?python[\d.]*", words[0]) and words[1:2] in (["-c"], ["-"], []):
            context.skip(f"The Python at {location.file}:{location.line}", "it is inside a shell command")
        _check_transfer(context, words, names, flags, location)
        trusts = {value.lower() for value in flags.all("--trust-remote-code")} - {"false", "0", "no"}
        if trusts or any(map(_TRUSTS_REMOTE_CODE.search, words)):
            context.add("remote-code", "high", location, "--trust-remote-code runs a hub repository's code.")
        if any(re.fullmatch(r"pip[\d.]*", name) for name in names):
            if "install" in words:
                check_pip_install(context, words[words.index("install") + 1 :], location)
                for name in flags.all("-r", "--requirement"):
                    if path := self._find(name) or self._find(
                        name.rpartition("/")[2]
                    ):  # Copied into an image.
                        context.requirement_files.append(path)
                    else:
                        what = f"The requirements at {location.file}:{location.line}"
                        context.skip_requirements(what, "their file was not found")
        elif names.isdisjoint(("install", "add", "clone", "pull")) and (
            launch := launch_of(words, location, self.variables, self._slurm)
        ):
            context.launches.append(launch)


def read_script(context: CheckContext, source: SourceFile, text: str) -> None:
    if source.path.name.lower().endswith("makefile"):
        text = _recipes(text)
    comments = split_commands(text)[1]
    context.comments[source.name] = comments
    directives = [line.split("#")[1].split()[1:] for _, line, _ in comments if line.startswith("#SBATCH")]
    script = ShellInterpreter(context, source.name, Flags([word for line in directives for word in line]))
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


def _piped_download(before: Command | None, command: Command) -> Command | None:
    """Which of the two is a download that is run as a script, if either is."""
    first, second = (" ".join(each.words)[:_LONGEST_COMMAND] if each else "" for each in (before, command))
    if _RUNS_OUTPUT.match(second) or (_RUNS_NEXT.fullmatch(first) and _FETCHES.match(second)):
        return command
    return (
        before
        if before and before.piped and _FETCHES.match(first) and _RUNS_INPUT.fullmatch(second)
        else None
    )


def _report_piped_download(context: CheckContext, location: Location) -> None:
    message, fix = "This runs whatever script is downloaded.", "Save it, and check its SHA-256 first."
    context.add("remote-code", "medium", location, message, fix)


def _substituted_downloads(command: Command) -> list[str]:
    """The downloads within `$(...)`."""
    return [inner for word in command.words if word[0] != "'" for inner in _SUBSTITUTED.findall(word)]


def _check_transfer(
    context: CheckContext, words: list[str], names: set[str], flags: Flags, location: Location
) -> None:
    if not names.isdisjoint(("curl", "wget", "aria2c", "git")):
        for before, word in pairwise(words):
            if before != "-x" and "proxy" not in before and not _PROBE.search(word):
                check_download(context, word, location)
    else:
        for name, value in flags.pairs:
            if re.search(r"data|model|weights|checkpoint|shards", name) or is_unencrypted_data(value):
                check_download(context, value, location)
    short = "curl" in names and any(re.fullmatch(r"-[fsSLOvJIiq#]*k[a-zA-Z]*", word) for word in words)
    long = ("curl" in names and flags.has("--insecure")) or flags.has(
        "--no-check-certificate", "--no-verify-ssl"
    )
    if short or long or "http.sslverify=false" in " ".join(words).lower().replace("sslverify ", "sslverify="):
        context.add(
            "tls-verification-off", "high", location, "This download accepts any server's certificate."
        )
