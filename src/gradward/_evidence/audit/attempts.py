"""What the verifier remembers of each attempt in a log, and the check of a signed head against that."""

import json
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from gradward._base.text import matches, printable
from gradward._evidence.audit import lines
from gradward._evidence.audit.heads import Head
from gradward._evidence.audit.lines import Record, WriterIdentity
from gradward._evidence.audit.results import Problem, problem
from gradward._evidence.audit.rotation import LogFiles

# The parts of a start record that are the same on every rank.
_COMMON = ("workers", "seats", "settings")


@dataclass
class Attempt:
    """One start of a job, as one log records it.

    It is the records from `first` up to `until`, and the bytes from `offset` up to `end`.
    """

    token: str
    key: str
    writers: tuple[WriterIdentity, ...]
    setup: bytes
    first: int
    offset: int
    until: int = 0
    end: int = 0
    shared: int = 0  # The next shared record's number.
    declared_lost: int = 0  # Shared records that gaps declared and that have not been skipped yet.
    stepped: bool = False
    closed: bool = False


class MissingRange(NamedTuple):
    """The records from `first` up to `until`, and their bytes, which are in no file here."""

    first: int
    until: int
    offset: int
    end: int


@dataclass
class CheckedLog:
    """One log, as far as its chain and signatures hold: `records` records in `size` bytes."""

    name: str
    parts: LogFiles
    holes: list[MissingRange] = field(default_factory=list)
    attempts: dict[str, Attempt] = field(default_factory=dict)
    records: int = 0
    size: int = 0
    gaps: int = 0
    lost: int = 0
    unwritten: bool = False  # A restart found that its predecessor had records that it could not write.
    broken: bool = False
    outvoted: bool = False
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def last(self) -> Attempt | None:
        return next(reversed(self.attempts.values()), None)

    def lacks(self, head: Head) -> bool:
        """Whether the record that `head` vouches for is in a file that is not here."""
        return any(hole.offset < head.size <= hole.end for hole in self.holes)

    def fault(self, record: int | None, kind: str, what: str) -> None:
        self.problems.append(problem(self.name, record, kind, what))

    def note(self, what: str) -> None:
        self.notes.append(printable(f"{self.name}: {what}"))


def attempt_of(record: Record, offset: int) -> Attempt:
    """Raises ValueError if the record is not a start record in full."""
    data = record["data"]
    writers = data.get("keepers")
    if not (
        data.get("format") == lines.FORMAT
        and type(data.get("version")) is int
        and data["version"] == lines.VERSION
        and matches(lines.NAME, data.get("log"))
        and matches(lines.TOKEN, data.get("attempt"))
        and matches(lines.KEY, data.get("key"))
        and isinstance(data.get("found", 0), dict | None)
        and isinstance(writers, list)
        and 0 < len(writers) <= lines.MOST_WRITERS
        and all(isinstance(one, dict) and matches(lines.NAME, one.get("log")) for one in writers)
        and all(matches(lines.KEY, one.get("key")) for one in writers)
    ):
        raise ValueError("a field of the start record is missing or of the wrong type")
    writers = tuple(
        WriterIdentity(*pair) for pair in sorted({one["log"]: one["key"] for one in writers}.items())
    )
    setup = sha256(json.dumps([data.get(name) for name in _COMMON], sort_keys=True).encode()).digest()
    return Attempt(data["attempt"], data["key"], writers, setup, record["seq"], offset)


def contradiction(log: CheckedLog, head: Head, whose: str) -> Problem | None:
    """What is wrong with the log so far, if `head` is true. `whose` names the head in the message."""
    if head.log != log.name:
        return problem(log.name, None, "head", f"{whose} belongs to another log, {head.log[:40]}.")
    attempt = log.attempts.get(head.attempt)
    if head.records > log.records:
        what = f"the log was cut here: {whose} counts {head.records} records, and {log.records} were left."
        return problem(log.name, log.records, "truncated", f"{what} {power_loss_hint(head, log.records)}")
    if head.records == log.records == 0:
        return None
    if log.lacks(head) and (attempt is None or attempt.key == head.key):
        return None
    if attempt is None or attempt.key != head.key or not (head.records or attempt.first == 0):
        return problem(log.name, None, "head", f"{whose} is from another attempt or key than the records.")
    if head.records and not (
        attempt.first < head.records <= attempt.until
        and attempt.offset < head.size <= attempt.end
        and lines.hash_in(log.parts.seal_before(head.size)).decode("latin-1") == head.hash
    ):
        what = f"this record, or one before it, is not what {whose} vouches for: the log was written anew."
        return problem(log.name, max(head.records - 1, 0), "rewritten", what)
    return None


def power_loss_hint(head: Head, record: int) -> str:
    if record < head.synced:
        return f"Lost power does not explain it: {head.synced} records were known to be on the disk."
    return (
        f"Lost power could explain it: only {head.synced} records were known to be on the disk. So could a "
        "copy of a running job that took the head after the log."
    )
