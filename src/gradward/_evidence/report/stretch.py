"""A run's parts: attempts, and in each the stretches of steps that count upward."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from gradward._base.events import Verdict, Worker
from gradward._evidence.report import values
from gradward._evidence.report.steps import Sample, Steps

_MOST_POINTS = 1024
_MOST_GAPS = 30
_COMPARED = {"secure_groups": "masked groups", "redundancy": "votes"}


class Seat(NamedTuple):
    """What stays the same when a restart deals the ranks out anew. Without hosts, `slot` is the worker."""

    host: str
    device: str
    slot: Worker


@dataclass(eq=False)
class Attempt:
    """One guard's life."""

    token: str
    number: int
    rows: dict[Worker, int]
    seats: dict[Seat, Worker]
    mode: str
    rule: str
    iid: bool
    tolerance: int
    not_covered: tuple[str, ...]
    compares: str  # What its detection compares.
    gossips: bool
    keepers: int
    logs: int  # How many of the keepers' logs are believed.
    closed: bool = False

    @classmethod
    def of(
        cls, token: str, number: int, data: Mapping[str, Any], joined: Iterable["Entry"], logs: int
    ) -> Self:
        summary, settings = values.mapping(data.get("summary")), values.mapping(data.get("settings"))
        later = (worker for entry in joined for worker in entry.workers)  # On a server they come one by one.
        workers = list(dict.fromkeys([*values.workers(data.get("workers")), *later]))[: values.MOST_WORKERS]
        return cls(
            token,
            number,
            {worker: row for row, worker in enumerate(workers)},
            _seats(workers, data.get("seats")),
            values.text(summary.get("mode"), 20),
            values.text(settings.get("rule") or summary.get("rule"), 40),
            settings.get("iid") is not False,
            values.whole(summary.get("tolerance")),
            not_covered(data),
            next((word for key, word in _COMPARED.items() if summary.get(key)), "gradients"),
            values.text(summary.get("topology")).startswith("gossip"),
            len(values.sequence(data.get("keepers"))),
            logs,
        )

    @cached_property
    def seat_of(self) -> dict[Worker, Seat]:
        return {worker: seat for seat, worker in self.seats.items()}

    @property
    def n(self) -> int:
        return len(self.rows)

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


class Spending(NamedTuple):
    """What a private worker says of itself."""

    worker: Worker
    epsilon: float
    budget: float
    delta: float


@dataclass(eq=False)
class Entry:
    """An event, however many logs have it."""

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
    spendings: tuple[Spending, ...] = ()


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
class Stretch:
    attempt: Attempt
    steps: Steps
    begins: int = 0
    resumptions: int = 0
    metric: Metric = field(default_factory=Metric)
    entries: list[Entry] = field(default_factory=list)
    holes: bool = False  # Some of its steps are in no log.
    parent: "Stretch | None" = None  # The one whose checkpoint it went on from.

    @property
    def origin(self) -> str:
        """What a state that was saved in this stretch calls it."""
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


def spendings(data: Mapping[str, Any]) -> Iterator[Spending]:
    for claim in map(values.mapping, values.sequence(data.get("workers"))[: values.MOST_WORKERS]):
        figures = (values.number(claim.get(name)) for name in Spending._fields[1:])
        if len(sound := [each for each in figures if each is not None and math.isfinite(each)]) == 3:
            yield from (Spending(worker, *sound) for worker in values.workers([claim.get("worker")]))


def not_covered(data: Mapping[str, Any]) -> tuple[str, ...]:
    gaps = values.sequence(values.mapping(data.get("summary")).get("not_covered"))
    return tuple(filter(None, map(values.text, gaps[:_MOST_GAPS])))


def _seats(workers: list[Worker], places: object) -> dict[Seat, Worker]:
    if len(values.sequence(places)) != len(workers):
        return {Seat("", "", worker): worker for worker in workers}
    taken: Counter[tuple[str, str]] = Counter()
    seats = {}
    for worker, place in zip(workers, values.sequence(places), strict=True):
        host, device, *_ = (values.text(part, 300) for part in (*values.sequence(place)[:2], "", ""))
        seats[Seat(host, device, taken[host, device])] = worker
        taken[host, device] += 1
    return seats
