"""The state that the stages of a check share: its findings so far, and the facts collected about the job."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from gradward._base.text import printable
from gradward._deploy.checker.findings import KINDS, Finding, Location, Severity

UNKNOWN = "\u2026"  # Stands in a text for a part that is known only when the job runs.
_LONGEST_QUOTE, _LONGEST_MESSAGE = 100, 1000


class Comment(NamedTuple):
    line: int
    text: str
    alone: bool  # No code precedes it on its line.


class Setting(NamedTuple):
    """A value from a file or the environment, with where it was set."""

    value: str
    location: Location


@dataclass
class Launch:
    """One way in which the job is started. `variables` are those set for it alone."""

    location: Location
    nodes: int | None = None
    per_node: int | None = None  # Workers on each node.
    total: int | None = None
    multi_node: bool = False  # Known to span machines, though their number may be unknown.
    store: Setting | None = None
    backend: str | None = None
    variables: dict[str, Setting] = field(default_factory=dict)
    torchrun: bool = False  # The launcher opens a store of its own, whichever the script uses.
    implied: bool = False  # Inferred from variables or an address, with no launch command.

    def value(self, variable: str) -> str:
        return self.variables[variable].value.strip() if variable in self.variables else ""

    @property
    def workers(self) -> int | None:
        return self.total or (self.nodes * self.per_node if self.nodes and self.per_node else None)

    @property
    def leaves_machine(self) -> bool:
        return self.multi_node or (self.nodes or 1) > 1


@dataclass(frozen=True)
class GuardConfig:
    """A guard's settings, from a call of `protect`, a `job.toml` or the guard itself."""

    location: Location
    topology: str = "ring"
    rule: str | None = "auto"  # None if only the running job knows.
    f: int | None = None
    workers: int | None = None
    quorum: int | None = None
    verify: bool = False
    group_size: int | None = None  # Under secure aggregation.
    keywords: Mapping[str, object] = field(default_factory=dict)  # Among them, the rule's options.


@dataclass(frozen=True)
class Dependency:
    """A required package. `loose` is the severity of a missing pin, or None in a lock or constraints file."""

    name: str
    versions: SpecifierSet
    location: Location
    loose: Severity | None

    @property
    def pin(self) -> str | None:
        exact = (each for each in self.versions if each.operator in ("==", "===") and "*" not in each.version)
        return next((each.version for each in exact), None)


@dataclass
class CheckContext:
    """Collects the findings of one check, and the facts that only mean something across several files."""

    root: Path
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sourced: set[str] = field(default_factory=set)  # Files of variables that some launch reads.
    examined: set[str] = field(default_factory=set)
    comments: dict[str, list[Comment]] = field(default_factory=dict)
    cells: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # See `ParsedModule.cells`.
    environment: dict[str, Setting] = field(default_factory=dict)  # What every launch inherits.
    launches: list[Launch] = field(default_factory=list)
    process_groups: list[Setting] = field(default_factory=list)  # Each with the name of its backend.
    stores: list[Setting] = field(default_factory=list)
    guards: list[GuardConfig] = field(default_factory=list)
    dependencies: list[Dependency] = field(default_factory=list)
    requirement_files: list[Path] = field(default_factory=list)  # Those that a command names.
    built_images: set[str] = field(default_factory=set)  # Those that the project builds itself.
    key_paths: list[Path] = field(default_factory=list)  # Keys and certificates that a setting names.
    behind_policy: set[Location] = field(default_factory=set)  # Launches that a network policy covers.
    dependencies_incomplete: bool = False  # Some requirements could not be read.
    connects: bool = False  # Some script calls `gradward.connect`.

    def add(
        self,
        id: str,
        severity: Severity,
        location: Location,
        message: str,
        fix: str | None = None,
        once: bool = False,
    ) -> None:
        """Record a finding of the kind `id`. Without `fix` it gets that kind's usual one."""
        message = printable(message[:_LONGEST_MESSAGE])
        self.findings.append(Finding(id, severity, location, message, printable(fix or KINDS[id].fix), once))

    def unreadable(self, file: str, why: str, line: int | None = None, fix: str | None = None) -> None:
        """Report a file that could not be read. It could hide any finding, so the check fails."""
        self.add("not-examined", "medium", Location(file, line), f"Not examined: {why}.", fix)

    def skip(self, what: str, why: str) -> None:
        """List something under "Not checked", without failing the check. `why` completes "since"."""
        self.not_checked.append((printable(what), printable(why)))

    def skip_requirements(self, what: str, why: str) -> None:
        self.dependencies_incomplete = True
        self.skip(what, why)

    def find_file(self, name: str, beside: str) -> Path | None:
        """The project's file that a path means, counted from the folder of `beside` or else from the root."""
        folders = (self.root / beside).parent, self.root
        paths = (Path(os.path.normpath(folder / name)) for folder in folders)
        return next((each for each in paths if each.is_relative_to(self.root) and os.path.isfile(each)), None)

    def name_of(self, path: Path) -> str:
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()


def shortened(text: object) -> str:
    words = str(text)
    return words if len(words) <= _LONGEST_QUOTE else words[:_LONGEST_QUOTE] + UNKNOWN


def in_tests(file: str | None) -> bool:
    return not {"test", "tests"}.isdisjoint((file or "").split("/")[:-1])
