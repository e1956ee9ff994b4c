"""What the readers gather: findings that one file shows, and facts that mean something only together."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from gradward._base.text import printable
from gradward._deploy.posture.findings import KINDS, Finding, Place, Severity

UNKNOWN = "\u2026"  # Stands in a text for a part that is known only when the job runs.
_LONGEST_QUOTE, _LONGEST_MESSAGE = 100, 1000


class Setting(NamedTuple):
    value: str
    place: Place


@dataclass
class Launch:
    """One way in which the job is started. `variables` are those set for it alone."""

    place: Place
    nodes: int | None = None
    each: int | None = None  # Workers on a node.
    total: int | None = None
    spread: bool = False  # It spans machines, though their number may be unknown.
    store: Setting | None = None
    backend: str | None = None
    variables: dict[str, Setting] = field(default_factory=dict)
    torchrun: bool = False  # It opens a store of its own, whichever the script uses.
    implied: bool = False  # By variables or an address, with no command.

    def value(self, variable: str) -> str:
        return self.variables[variable].value.strip() if variable in self.variables else ""

    @property
    def workers(self) -> int | None:
        return self.total or (self.nodes * self.each if self.nodes and self.each else None)

    @property
    def leaves_machine(self) -> bool:
        return self.spread or (self.nodes or 1) > 1


@dataclass(frozen=True)
class Defence:
    """A guard's settings, from a call of `protect`, a `job.toml` or the guard itself."""

    place: Place
    topology: str = "ring"
    rule: str | None = "auto"  # None if only the running job knows.
    f: int | None = None
    workers: int | None = None
    quorum: int | None = None
    verify: bool = False
    group_size: int | None = None  # Under secure aggregation.
    keywords: Mapping[str, object] = field(default_factory=dict)  # Among them, the rule's options.


@dataclass(frozen=True)
class Need:
    """A requirement. `loose` is how much a missing pin matters, or None in a file that pins for others."""

    name: str
    versions: SpecifierSet
    place: Place
    loose: Severity | None

    @property
    def pin(self) -> str | None:
        exact = (each for each in self.versions if each.operator in ("==", "===") and "*" not in each.version)
        return next((each.version for each in exact), None)


@dataclass
class Survey:
    root: Path
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sourced: set[str] = field(default_factory=set)  # Files of variables that some launch reads.
    examined: set[str] = field(default_factory=set)
    comments: dict[str, list[tuple[int, str, bool]]] = field(default_factory=dict)  # Line, text, alone.
    cells: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # A notebook's lines in its file.
    environment: dict[str, Setting] = field(default_factory=dict)  # What every launch inherits.
    launches: list[Launch] = field(default_factory=list)
    groups: list[Setting] = field(default_factory=list)  # Where ranks are joined, with the backend's name.
    stores: list[Setting] = field(default_factory=list)
    defences: list[Defence] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)
    installed: list[Path] = field(default_factory=list)  # Files of requirements that a command names.
    built: set[str] = field(default_factory=set)  # Images that a command makes.
    secrets: list[Path] = field(default_factory=list)  # Keys and certificates that a setting names.
    fenced: set[Place] = field(default_factory=set)  # Launches behind a network policy.
    unlisted: bool = False  # Some requirements are missing from `needs`.
    connects: bool = False  # Some script is a server's worker.

    def add(
        self,
        id: str,
        severity: Severity,
        place: Place,
        message: str,
        fix: str | None = None,
        once: bool = False,
    ) -> None:
        message = printable(message[:_LONGEST_MESSAGE])
        self.findings.append(Finding(id, severity, place, message, printable(fix or KINDS[id].fix), once))

    def unreadable(self, file: str, why: str, line: int | None = None, fix: str | None = None) -> None:
        """For a file that could hide any finding, so that the check does not pass."""
        self.add("not-examined", "medium", Place(file, line), f"Not examined: {why}.", fix)

    def skip(self, what: str, why: str) -> None:
        self.not_checked.append((printable(what), printable(why)))

    def skip_requirements(self, what: str, why: str) -> None:
        self.unlisted = True
        self.skip(what, why)

    def name_of(self, path: Path) -> str:
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()


def quoted(text: object) -> str:
    words = str(text)
    return words if len(words) <= _LONGEST_QUOTE else words[:_LONGEST_QUOTE] + UNKNOWN


def in_tests(file: str | None) -> bool:
    return not {"test", "tests"}.isdisjoint((file or "").split("/")[:-1])
