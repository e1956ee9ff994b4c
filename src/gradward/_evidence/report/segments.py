"""The parts of a run: its attempts, the segments of rising steps in each, and their events."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from gradward._base.events import Verdict, Worker
from gradward._evidence.report import values
from gradward._evidence.report.steps import Sample, StepStats

_MOST_POINTS = 1024
_MOST_GAPS = 30
_COMPARED = {"secure_groups": "masked groups", "redundancy": "votes"}


class WorkerSlot(NamedTuple):
    """Identifies a worker across restarts, which may give it another rank.

    Without hosts, `ordinal` is the worker.
    """

    host: str
    device: str
    ordinal: Worker


@dataclass(eq=False)
class Attempt:
    """One start of a job: its workers, and how it was protected."""

    token: str
    number: int
    positions: dict[Worker, int]
    slots: dict[WorkerSlot, Worker]
    mode: str
    rule: str
    iid: bool | None
    tolerance: int
    not_covered: tuple[str, ...]
    compares: str  # What its detection compares.
    gossips: bool
    writers: int
    logs: int  # How many of the writers' logs are believed.
    closed: bool = False

    @classmethod
    def of(
        cls, token: str, number: int, data: Mapping[str, Any], joined: Iterable["LoggedEvent"], logs: int
    ) -> Self:
        summary, settings = values.mapping(data.get("summary")), values.mapping(data.get("settings"))
        later = (worker for entry in joined for worker in entry.workers)  # On a server they come one by one.
        workers = list(dict.fromkeys([*values.workers(data.get("workers")), *later]))[: values.MOST_WORKERS]
        return cls(
            token,
            number,
            {worker: position for position, worker in enumerate(workers)},
            _slots(workers, data.get("seats")),
            values.text(summary.get("mode"), 20),
            values.text(settings.get("rule") or summary.get("rule"), 40),
            iid if isinstance(iid := settings.get("iid"), bool) else None,
            values.whole(summary.get("tolerance")),
            not_covered(data),
            next((word for key, word in _COMPARED.items() if summary.get(key)), "gradients"),
            values.text(summary.get("topology")).startswith("gossip"),
            len(values.sequence(data.get("keepers"))),
            logs,
        )

    @cached_property
    def slot_of(self) -> dict[Worker, WorkerSlot]:
        return {worker: slot for slot, worker in self.slots.items()}

    @property
    def n(self) -> int:
        return len(self.positions)

    @property
    def blind(self) -> bool:
        return self.mode == "off" or self.n < 3

    @property
    def exposed(self) -> str:
        """Why a bad gradient would count in full, if it would."""
        if self.mode == "off":
            return "the guard was off"
        if self.mode == "watch":
            return "the guard only watched"
        if self.n < 3:
            return "fewer than 3 workers have no majority"
        if self.tolerance:
            return ""
        return (
            "rule mean bounds nothing"
            if self.rule == "mean"
            else f"rule {self.rule} withstands no bad worker here"
        )


class PrivacyClaim(NamedTuple):
    """The privacy that a worker reports it has spent, and its budget."""

    worker: Worker
    epsilon: float
    budget: float
    delta: float


class Attestation(NamedTuple):
    """How a server attested a worker. `unchecked` names the checks that it could not make."""

    method: str
    measurement: str
    machine: str
    firmware: str
    gpus: int
    unchecked: tuple[str, ...]

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Self:
        method, measurement, machine, firmware = (
            values.text(data.get(key), 200) for key in ("method", "measurement", "machine", "firmware")
        )
        unchecked = tuple(values.text(each, 40) for each in values.sequence(data.get("unchecked"))[:20])
        return cls(method, measurement, machine, firmware, len(values.sequence(data.get("gpus"))), unchecked)


@dataclass(eq=False)
class LoggedEvent:
    """An event, once, however many logs hold it."""

    kind: str
    step: int
    time: float | None
    message: str
    workers: tuple[Worker, ...]
    logs: set[str] = field(default_factory=set)
    agreed: bool = False  # Most of its attempt's logs have it.
    verdicts: tuple[Verdict, ...] = ()
    close_up: list[Sample] = field(default_factory=list)
    to_step: int = 0
    span: int = 1  # How many steps, up to its own, it speaks of.
    complete: bool = True
    path: str = ""
    sha256: str = ""
    origin: str = ""
    error: str = ""
    privacy_claims: tuple[PrivacyClaim, ...] = ()
    attestation: Attestation | None = None


@dataclass
class Metric:
    """A validation metric. Thinning keeps the extremes, and the values that are not finite."""

    points: list[tuple[int, float]] = field(default_factory=list)

    def add(self, step: int, value: float) -> None:
        self.points.append((step, value))
        if len(self.points) > _MOST_POINTS:
            self._thin()

    def _thin(self) -> None:
        first, last = min(self.points)[0], max(self.points)[0]
        width = (last - first) // (_MOST_POINTS // 8) + 1
        groups: dict[tuple[int, bool], list[tuple[int, float]]] = {}
        for point in self.points[:-1]:
            groups.setdefault(((point[0] - first) // width, math.isfinite(point[1])), []).append(point)
        kept = {pick(group, key=lambda p: p[1]) for group in groups.values() for pick in (min, max)}
        self.points = [*sorted(kept, key=lambda p: p[0]), self.points[-1]]


@dataclass(eq=False)
class Segment:
    """A run of rising steps within an attempt. A resume ends one segment and begins the next."""

    attempt: Attempt
    steps: StepStats
    begins: int = 0
    resumptions: int = 0
    metric: Metric = field(default_factory=Metric)
    entries: list[LoggedEvent] = field(default_factory=list)
    holes: bool = False  # Some of its steps are in no log.
    parent: "Segment | None" = None  # The one whose checkpoint it went on from.

    @property
    def origin(self) -> str:
        """What a state that was saved in this segment calls it."""
        return f"{self.attempt.token}/{self.resumptions}"

    @property
    def ends(self) -> int:
        return max(self.steps.last + 1, self.begins)


def verdict(data: Mapping[str, Any], fallback: tuple[Worker, ...], step: int) -> Verdict:
    worker = (*values.workers([data.get("worker")]), *fallback, "?")[0]
    step = values.whole(data.get("step", step))
    return Verdict(
        worker,
        min(values.whole(data.get("since")), step),
        step,
        values.text(data.get("kind"), 30),
        values.text(data.get("reason")),
        tuple(values.text(name, 120) for name in values.sequence(data.get("parameters"))[:5]),
        values.text(data.get("host"), 120) or None,
        values.text(data.get("device"), 40) or None,
    )


def privacy_claims(data: Mapping[str, Any]) -> Iterator[PrivacyClaim]:
    for claim in map(values.mapping, values.sequence(data.get("workers"))[: values.MOST_WORKERS]):
        figures = (values.number(claim.get(name)) for name in PrivacyClaim._fields[1:])
        if len(sound := [each for each in figures if each is not None and math.isfinite(each)]) == 3:
            yield from (PrivacyClaim(worker, *sound) for worker in values.workers([claim.get("worker")]))


def not_covered(data: Mapping[str, Any]) -> tuple[str, ...]:
    gaps = values.sequence(values.mapping(data.get("summary")).get("not_covered"))
    return tuple(filter(None, map(values.text, gaps[:_MOST_GAPS])))


def _slots(workers: list[Worker], places: object) -> dict[WorkerSlot, Worker]:
    if len(values.sequence(places)) != len(workers):
        return {WorkerSlot("", "", worker): worker for worker in workers}
    taken: Counter[tuple[str, str]] = Counter()
    slots = {}
    for worker, place in zip(workers, values.sequence(places), strict=True):
        host, device, *_ = (values.text(part, 300) for part in (*values.sequence(place)[:2], "", ""))
        slots[WorkerSlot(host, device, taken[host, device])] = worker
        taken[host, device] += 1
    return slots
