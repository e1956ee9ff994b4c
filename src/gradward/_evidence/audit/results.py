"""What verification finds."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from gradward._base.text import printable

Status = Literal["intact", "running", "crashed", "incomplete", "tampered"]

# These say that something could not be checked. Every other kind says that something was changed.
UNCHECKED = ("missing", "version")


@dataclass(frozen=True)
class Problem:
    """One way in which the logs were altered, or could not be checked.

    `record` is the seq of the first bad record, and `line` its line, counted from 1.
    """

    log: str | None
    record: int | None
    line: int | None
    kind: str
    message: str


def problem(log: str | None, record: int | None, kind: str, what: str) -> Problem:
    line = None if record is None else record + 1
    place = "" if record is None else f", line {line} (record {record})"
    return Problem(log, record, line, kind, printable(f"{log}{place}: {what}" if log else what))


@dataclass(frozen=True)
class LogResult:
    """The result of verifying one log.

    `records` counts the good ones from the start, of which `missing` were in rotated files that are gone.

    `outvoted`: most of the logs say otherwise. `whole`: it lacks no record, rotated away or never written.
    """

    name: str
    status: Status
    records: int
    keys: tuple[str, ...]
    outvoted: bool
    missing: int
    whole: bool


@dataclass(frozen=True)
class Verification:
    """The result of verifying all the logs in a run's folder.

    `status` says whether the logs hold together, which a forger's do too. Show people `verdict`.

    `signer_checked`: every attempt's key was compared with the keys that the user gave. `authenticated`:
    those keys or the kept heads confirm who wrote each attempt. `whole`: no log or record is known to be
    missing, not even one that the user allowed to be.
    """

    status: Status
    signer_checked: bool
    summary: str
    logs: tuple[LogResult, ...]
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]
    heads_checked: int
    authenticated: bool
    whole: bool

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def verdict(self) -> str:
        return self.qualified(self.status, self.whole)

    def qualified(self, status: Status, whole: bool) -> str:
        """That status, but never `intact` on less than all of a genuine log."""
        if status != "intact":
            return status
        return "unauthenticated" if not self.authenticated else "intact" if whole else "incomplete"

    def document(self) -> dict[str, Any]:
        logs = [
            dataclasses.asdict(log)
            | {"name": printable(log.name), "keys": list(log.keys)}
            | {"status": self.qualified(log.status, log.whole)}
            for log in self.logs
        ]
        problems = [
            {**dataclasses.asdict(one), "log": one.log and printable(one.log)} for one in self.problems
        ]
        lists = {"logs": logs, "problems": problems, "notes": list(self.notes)}
        return {"ok": self.ok, **dataclasses.asdict(self), "status": self.verdict, **lists}
