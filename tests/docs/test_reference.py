"""The reference page lists the public surface, and nothing else."""

import dataclasses
import importlib
import inspect
import re
import tomllib

import typer

from gradward import _cli
from tests.docs.pages import ROOT, page, prose

SOURCE = ROOT / "src/gradward"
# No user makes one of these, so only their members are promised.
RETURNED = {
    "Link": "gradward._server.worker.link",
    "JobGuard": "gradward._distributed.job_guard",
    "PrivateLoader": "gradward._core.privacy.loader",
    "Scan": "gradward._data.scanner.result",
}

# For the jobs, the server and the arena, which hold a `Guard`. They are no promise to users.
FOR_HOSTS = {
    "around",
    "read_moments",
    "open",
    "stepping",
    "rehearse",
    "summarise",
    "note_file",
    "resume",
    "end",
}


def table(heading):
    """For each row, the words in code type in its first cell and in its second."""
    section = prose(page("reference")).split(f"## {heading}\n")[1].split("\n## ")[0]
    cells = [line.split("|")[1:3] for line in section.splitlines() if re.match(r"\| \[?`", line)]
    words = [[" ".join(re.findall(r"`([^`]+)`", cell)) for cell in row] for row in cells]
    return {name: re.findall(r"[^\s,]+", listed) for name, listed in words}


def public():
    for path in SOURCE.iterdir():
        if path.name == "__init__.py" or (path.name[0] != "_" and (path.suffix == ".py" or path.is_dir())):
            name = f"gradward.{path.stem}".removesuffix(".__init__")
            module = importlib.import_module(name)
            yield from ((f"{name}.{each}", getattr(module, each)) for each in module.__all__)


def parameters(thing):
    if isinstance(thing, type) and issubclass(thing, Exception):
        return []
    found = inspect.signature(thing).parameters.values()
    return ["**" * (each.kind is each.VAR_KEYWORD) + each.name for each in found]


def members(kind):
    """What the package itself defines on it, but for a dataclass's fields, which are its parameters."""
    fields = {each.name for each in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    own = [base for base in kind.__mro__ if base.__module__.startswith("gradward")]
    given = {name for base in kind.__mro__ if base not in own for name in vars(base)}
    given |= FOR_HOSTS if kind.__name__ == "Guard" else set()
    return sorted({name for base in own for name in vars(base) if name[0] != "_"} - fields - given)


def commands(command, *words):
    if hasattr(command, "commands"):
        for name, each in command.commands.items():
            yield from commands(each, *words, name)
    else:
        named = [each.opts[0] if each.opts[0][0] == "-" else each.metavar for each in command.params]
        yield " ".join(words), named


def test_the_names_and_their_parameters():
    assert table("Names") == {name: parameters(thing) for name, thing in public()}


def test_the_members():
    kinds = {name.rpartition(".")[2]: thing for name, thing in public() if isinstance(thing, type)}
    kinds |= {name: getattr(importlib.import_module(home), name) for name, home in RETURNED.items()}
    assert table("Members") == {name: members(kind) for name, kind in kinds.items() if members(kind)}


def test_the_commands_and_that_each_takes_json():
    found = dict(commands(typer.main.get_command(_cli.app)))
    assert all("--json" in words for words in found.values())
    listed = {name: {*words, "--json"} for name, words in table("Commands").items()}
    assert listed == {name: set(words) for name, words in found.items()}


def test_the_variables():
    read = {
        name for path in SOURCE.rglob("*.py") for name in re.findall(r'"(GRADWARD_\w+)"', path.read_text())
    }
    assert read <= set(table("Environment"))
    assert all(
        any(name in path.read_text() for path in SOURCE.rglob("*.py")) for name in table("Environment")
    )


def test_the_extras():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(table("Extras")) == extras.keys() - {"dev"}
