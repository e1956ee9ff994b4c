"""Merges the verified records of a run's logs into one history.

Any one log's writer may be the intruder, so an event counts as agreed only if most of the logs hold it.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gradward._base.events import Worker
from gradward._evidence.audit.lines import Record
from gradward._evidence.audit.results import Verification
from gradward._evidence.audit.rotation import read
from gradward._evidence.audit.verification import verify
from gradward._evidence.report import values
from gradward._evidence.report.columns import Grid
from gradward._evidence.report.segments import (
    Attempt,
    Attestation,
    LoggedEvent,
    Segment,
    not_covered,
    privacy_claims,
    verdict,
)
from gradward._evidence.report.steps import Step, StepStats

_MOST_OF_A_KIND = 20_000  # The latest are kept.


@dataclass(frozen=True)
class History:
    """A run's segments in order, and the result of verifying its logs."""

    name: str
    verification: Verification
    segments: list[Segment]
    steps_in_a_column: int

    @property
    def attempts(self) -> list[Attempt]:
        return list(dict.fromkeys(segment.attempt for segment in self.segments))

    def who(self, segment: Segment, worker: Worker) -> Worker | values.FormerWorker:
        """What that segment's worker is called now."""
        slot, now = segment.attempt.slot_of.get(worker), self.segments[-1].attempt.slots
        if slot is not None and slot in now:
            return now[slot]
        return values.FormerWorker(worker, segment.attempt.number)

    def entries(self, *kinds: str) -> list[tuple[Segment, LoggedEvent]]:
        return [(each, entry) for each in self.segments for entry in each.entries if entry.kind in kinds]


@dataclass(eq=False)
class _AttemptRecords:
    """One attempt in one log: the records from its start record up to `until`."""

    log: str
    start: Record
    until: int = 0
    missing: int = 0  # Of those records, how many were in rotated files that are gone.
    _kinds: dict[str, deque[Record]] = field(default_factory=dict)
    _joined: set[str] = field(default_factory=set)

    def note(self, record: Record) -> None:
        kind = record["kind"]
        # A worker's first joining gives it its column, so later ones must not push that out.
        if kind == "joined" and len(self._joined) < _MOST_OF_A_KIND:
            who = repr(record["workers"])[:200]
            kind = kind if who in self._joined else "first joined"
            self._joined.add(who)
        self._kinds.setdefault(kind, deque(maxlen=_MOST_OF_A_KIND)).append(record)

    @property
    def token(self) -> str:
        return str(self.start["data"]["attempt"])

    def events(self) -> list[Record]:
        found = (record for kind in self._kinds.values() for record in kind if record["seq"] < self.until)
        return sorted(found, key=lambda record: record["seq"])

    def extent(self) -> tuple[int, int]:
        resumptions = sum(record["kind"] == "resumed" for record in self.events())
        return resumptions, self.until - self.start["seq"] - self.missing


class _LogCollector:
    """Collects the events of each log during verification, and then picks the logs to trust."""

    def __init__(self) -> None:
        self._parts: dict[str, list[_AttemptRecords]] = defaultdict(list)

    def add(self, log: str, record: Record) -> None:
        """For `verify(each=)`, which has checked the record's shape, but not yet its signature."""
        if record["kind"] == "start":
            self._parts[log].append(_AttemptRecords(log, record, record["seq"]))
        part = self._parts[log][-1]
        part.missing += record["seq"] - part.until
        part.until = record["seq"] + 1
        if record["kind"] not in ("start", "step", "metric", "continued"):
            part.note(record)

    def trusted(self, verification: Verification) -> list[list[_AttemptRecords]]:
        """For each attempt in order, its verified parts: those of unaltered logs, if there are any."""
        sound = [log for log in verification.logs if log.status != "tampered"]
        altered = [log for log in verification.logs if log.status == "tampered" and not log.outvoted]
        attempts: dict[str, list[_AttemptRecords]] = {}
        for logs in sound, altered:
            taken = set(attempts)
            for log in logs:
                for part in self._parts[log.name]:
                    part.until = min(part.until, log.records)
                    if part.until > part.start["seq"] and part.token not in taken:
                        attempts.setdefault(part.token, []).append(part)
        return _in_order(attempts, [self._parts[log.name] for log in (*sound, *altered)])


def read_history(folder: Path, keys: Iterable[Path], heads: Iterable[Path], allow_missing: bool) -> History:
    collector, grid = _LogCollector(), Grid()
    verification = verify(folder, keys, heads, allow_missing, collector.add)
    readers = {log.name: read(folder / log.name) for log in verification.logs}
    segments: list[Segment] = []
    for number, parts in enumerate(collector.trusted(verification), 1):
        main, entries = _median_log(parts), _merged(parts)
        joined = [each for some in entries.values() for each in some if each.kind == "joined" and each.agreed]
        attempt = Attempt.of(main.token, number, main.start["data"], joined, len(parts))
        segments += _SegmentBuilder(attempt, entries, grid).build(_records(readers[main.log], main))
    for index, segment in enumerate(segments):
        segment.parent = _parent(segment, segments[:index])
    return History(values.text(folder.resolve().name, 80), verification, segments, grid.width)


def _records(reader: Iterator[Record], part: _AttemptRecords) -> Iterator[Record]:
    """Leaves the reader just past the start record of the log's next attempt."""
    onward = itertools.dropwhile(lambda record: record["seq"] < part.start["seq"], reader)
    return itertools.takewhile(lambda record: record["seq"] < part.until, onward)


def _merged(parts: list[_AttemptRecords]) -> dict[int, list[LoggedEvent]]:
    """Each event once, by how many times the guard had been resumed before."""
    found: dict[tuple[object, ...], LoggedEvent] = {}
    merged: dict[int, list[LoggedEvent]] = {}
    for part in parts:
        resumptions = 0
        for record in part.events():
            resumptions += record["kind"] == "resumed"
            # An end record's summary holds the writer's own path.
            data = None if record["kind"] == "end" else repr(record["data"])
            key = resumptions, record["kind"], record["step"], record["message"], *record["workers"], data
            if key not in found:
                found[key] = _entry(record)
                merged.setdefault(resumptions, []).append(found[key])
            found[key].logs.add(part.log)
    for entry in found.values():
        entry.agreed = 2 * len(entry.logs) > len(parts)
    return merged


def _entry(record: Record) -> LoggedEvent:
    kind, step, data = record["kind"], values.whole(record["step"]), record["data"]
    workers = values.workers(record["workers"])
    entry = LoggedEvent(
        values.text(kind, 30),
        step,
        values.number(record["time"]),
        values.text(record["message"], 700),
        workers,
    )
    if kind == "named":
        entry.verdicts = (verdict(data, workers, step),)
    elif kind == "resumed":
        carried = values.sequence(data.get("verdicts"))[: values.MOST_WORKERS]
        entry.verdicts = tuple(verdict(values.mapping(each), (), step) for each in carried)
        entry.origin = values.text(data.get("origin"), 100)
    elif kind == "privacy":
        entry.privacy_claims = tuple(privacy_claims(data))
    elif kind == "attested":
        entry.attestation = Attestation.of(data)
    elif kind == "attestation_failed":
        entry.error = values.text(data.get("reason"), 60).removeprefix("attestation:")
    elif kind == "left_out":
        entry.span = values.whole(data.get("of"))
    elif kind == "refused":
        entry.error = values.text(data.get("error"), 40)
    elif kind == "rolled_back":
        entry.to_step, entry.complete = values.whole(data.get("to_step")), data.get("complete") is True
    elif kind in ("checkpoint", "manifest"):
        entry.path, entry.sha256 = str(data.get("path"))[:4096], values.text(data.get("sha256"), 64)
    return entry


class _SegmentBuilder:
    """Reads one attempt's steps from one log into segments. Each resume begins a new one."""

    def __init__(self, attempt: Attempt, entries: dict[int, list[LoggedEvent]], grid: Grid) -> None:
        self._attempt, self._entries, self._grid = attempt, entries, grid
        self._stretches: list[Segment] = []
        self._resumptions = 0
        self._named: dict[tuple[Worker, int], LoggedEvent] = {}

    def build(self, records: Iterator[Record]) -> list[Segment]:
        segment = self._begin(0)
        for record in records:
            kind, step, data = record["kind"], values.whole(record["step"]), record["data"]
            if kind == "step":
                segment.steps.add(Step(step, record["workers"], data))
            elif kind == "metric" and (value := values.number(data.get("value"))) is not None:
                segment.metric.add(step, value)
            elif kind == "named":
                self._attach_close_up(segment, step, values.workers(record["workers"]))
            elif kind in ("loss_spike", "metric_drop"):
                segment.steps.note_alarm()
            elif kind == "gap":
                segment.holes = True
            elif kind == "resumed":
                self._resumptions += 1
                segment = self._begin(step)
            elif kind == "end":
                self._attempt.closed = True
                self._attempt.not_covered = not_covered(data) or self._attempt.not_covered
        segment.steps.finish()
        # What only other logs hold is still shown.
        segment.entries += [entry for _, later in sorted(self._entries.items()) for entry in later]
        return self._stretches

    def _begin(self, step: int) -> Segment:
        entries = sorted(self._entries.pop(self._resumptions, []), key=lambda entry: entry.step)
        if self._stretches:
            self._stretches[-1].steps.finish()
            if not self._stretches[-1].steps.count:
                entries = self._stretches.pop().entries + entries
        verdicts = (
            each for each in entries if each.agreed and each.kind in ("named", "group_named", "resumed")
        )
        steps = StepStats(
            self._attempt.positions, self._grid, (worker for each in verdicts for worker in each.workers)
        )
        self._stretches.append(Segment(self._attempt, steps, step, self._resumptions, entries=entries))
        self._named = {
            (entry.verdicts[0].worker, entry.step): entry
            for entry in entries
            if entry.kind == "named" and entry.agreed
        }
        return self._stretches[-1]

    def _attach_close_up(self, segment: Segment, step: int, workers: tuple[Worker, ...]) -> None:
        for worker in workers:
            if (worker, step) in self._named and worker in self._attempt.positions:
                self._named[worker, step].close_up = segment.steps.close_up(self._attempt.positions[worker])


def _parent(segment: Segment, earlier: list[Segment]) -> Segment | None:
    """The segment that saved the state from which this one went on. Failing that, the latest that fits."""
    if not segment.resumptions:
        return None
    origins = [entry.origin for entry in segment.entries if entry.kind == "resumed" and entry.agreed]
    if origins and (token := origins[-1].rpartition("/")[0]):
        if saver := next((each for each in earlier if each.origin == origins[-1]), None):
            return saver
        if token != segment.attempt.token and all(each.attempt.token != token for each in earlier):
            return None
    begun = [each for each in reversed(earlier) if each.begins <= segment.begins]
    # If the end of a log is lost, the checkpoint is from beyond it.
    return next((each for each in begun if segment.begins <= each.ends), begun[0] if begun else None)


def _median_log(parts: list[_AttemptRecords]) -> _AttemptRecords:
    """The one to take the steps from. One writer can make it neither the shortest nor the longest."""
    return sorted(parts, key=_AttemptRecords.extent)[len(parts) // 2]


def _in_order(
    attempts: dict[str, list[_AttemptRecords]], logs: list[list[_AttemptRecords]]
) -> list[list[_AttemptRecords]]:
    """By time, but never against the order in a log, since the hosts' clocks may differ."""
    times = {token: float(_median_log(parts).start["time"]) for token, parts in attempts.items()}
    for parts in logs:
        tokens = [part.token for part in parts if part in attempts.get(part.token, ())]
        for index in range(1, len(tokens)):
            times[tokens[index]] = max(times[tokens[index]], times[tokens[index - 1]] + 1e-3)
    return [attempts[token] for token in sorted(times, key=times.__getitem__)]
