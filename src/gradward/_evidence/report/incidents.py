"""What became of each verdict, as far as the latest model goes."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gradward._base.events import Verdict, Worker
from gradward._evidence.report.history import History
from gradward._evidence.report.segments import Attempt, LoggedEvent, Segment, WorkerSlot
from gradward._evidence.report.steps import Sample
from gradward._evidence.report.values import FOREVER, FormerWorker

# `behind`: the job went back to before it. `earlier`: a new guard began since, perhaps on another model.
Fate = Literal["open", "rolled_back", "behind", "earlier"]
Lineage = dict[Segment, int]


@dataclass(eq=False)
class Incident:
    """One verdict, and what its worker did to the latest model."""

    verdict: Verdict
    segment: Segment
    slot: WorkerSlot | None
    who: Worker | FormerWorker  # As the latest attempt calls it.
    close_up: list[Sample] = field(default_factory=list)
    carried: bool = False  # It came with a checkpoint, and its steps are in no log here.
    pardon: tuple[Segment, LoggedEvent] | None = None
    rollback: LoggedEvent | None = None
    fate: Fate = "open"
    counted: int = 0  # The latest model's steps, from the first suspect one, in which it had a part.
    exposed: str = ""  # Why it counted in full in some of them.
    heirs: dict[Attempt, Worker] = field(default_factory=dict)  # Who had its verdict on another mesh.

    def worker_in(self, segment: Segment) -> Worker | None:
        if segment.attempt in self.heirs:
            return self.heirs[segment.attempt]
        return None if self.slot is None else segment.attempt.slots.get(self.slot)


def lineage_of(history: History) -> Lineage:
    """The segments that made the latest model, each with the step at which the model left it."""
    lineage: Lineage = {}
    segment, leaves = next(reversed(history.segments), None), FOREVER
    while segment is not None:
        lineage[segment] = leaves
        leaves, segment = segment.begins, segment.parent
    return dict(reversed(lineage.items()))


def find_incidents(history: History, lineage: Lineage) -> list[Incident]:
    found: list[Incident] = []
    known: set[tuple[object, ...]] = set()
    for segment in history.segments:
        slots = segment.attempt.slot_of
        for entry in (entry for entry in segment.entries if entry.agreed):
            carried = entry.kind == "resumed"
            for verdict in entry.verdicts:
                if not carried or _identity(verdict) not in known:
                    slot, who = slots.get(verdict.worker), history.who(segment, verdict.worker)
                    found.append(Incident(verdict, segment, slot, who, entry.close_up, carried))
            known.update(map(_identity, entry.verdicts))
            if carried:
                _follow(found, segment, entry, history)
            elif entry.kind in ("pardoned", "rolled_back"):
                _settle(found, segment, entry, lineage)
    for incident in found:
        incident.fate = _fate(incident, lineage, history)
    _count([incident for incident in found if incident.fate == "open"], lineage)
    return found


def _identity(verdict: Verdict) -> tuple[object, ...]:
    """A restart may give the worker another rank, but the rest of its verdict stays."""
    return verdict.since, verdict.step, verdict.reason, verdict.host, verdict.device


def _follow(incidents: list[Incident], segment: Segment, entry: LoggedEvent, history: History) -> None:
    """Find the verdicts that a resume has given to a worker in another slot. Several may read alike."""
    placed = {(_identity(each.verdict), each.worker_in(segment)) for each in incidents}
    moved: defaultdict[object, list[Worker]] = defaultdict(list)
    for verdict in entry.verdicts:
        if (_identity(verdict), verdict.worker) not in placed and verdict.worker in segment.attempt.positions:
            moved[_identity(verdict)].append(verdict.worker)
    for incident in reversed(incidents):
        if incident.worker_in(segment) is None and (workers := moved[_identity(incident.verdict)]):
            heir = incident.heirs[segment.attempt] = workers.pop()
            if not isinstance(who := history.who(segment, heir), FormerWorker):
                incident.who = who


def _settle(incidents: list[Incident], segment: Segment, entry: LoggedEvent, lineage: Lineage) -> None:
    if entry.step >= lineage.get(segment, FOREVER):
        return  # The job went back to before this.
    for incident in incidents:
        if incident.pardon is None and incident.worker_in(segment) in entry.workers:
            if entry.kind == "pardoned":
                incident.pardon = segment, entry
            else:
                incident.rollback = entry


def _fate(incident: Incident, lineage: Lineage, history: History) -> Fate:
    if incident.segment not in lineage:
        order = history.segments.index
        return "earlier" if order(incident.segment) < order(next(iter(lineage))) else "behind"
    if lineage[incident.segment] <= incident.verdict.since:
        return "behind"
    return "open" if incident.rollback is None else "rolled_back"


def _count(incidents: list[Incident], lineage: Lineage) -> None:
    for segment, leaves in lineage.items():
        workers = {incident: incident.worker_in(segment) for incident in incidents}
        here = {each: segment.attempt.positions[who] for each, who in workers.items() if who is not None}
        if here:
            since = np.array([incident.verdict.since for incident in here], np.int64)
            until = np.array([min(each.pardon[1].step, leaves) if each.pardon else leaves for each in here])
            counts = segment.steps.counted(np.array([*here.values()]), since, until)
            for incident, count in zip(here, counts.tolist(), strict=True):
                incident.counted += count
                incident.exposed = incident.exposed or (segment.attempt.exposed if count else "")


def lasting(history: History, lineage: Lineage, *kinds: str) -> list[LoggedEvent]:
    """Such events of the steps that the latest model has in it."""
    kept: list[LoggedEvent] = []
    for segment, entry in history.entries("rolled_back", *kinds):
        # A checkpoint at a step holds only the steps before it. Its note may be in one log alone.
        noted = entry.kind == "checkpoint"
        if entry.step - noted >= lineage.get(segment, -1) or not (entry.agreed or noted):
            continue
        if entry.kind == "rolled_back":
            kept = [each for each in kept if each.step <= entry.to_step]
        else:
            kept.append(entry)
    return kept
