"""What became of each verdict, as far as the latest model goes."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gradward._base.events import Verdict, Worker
from gradward._evidence.report.history import History
from gradward._evidence.report.steps import Sample
from gradward._evidence.report.stretch import Entry, Seat, Stretch
from gradward._evidence.report.values import FOREVER, Former

# `behind`: the job went back to before it. `earlier`: a new guard has begun since, on who knows which model.
Fate = Literal["open", "rolled_back", "behind", "earlier"]
Lineage = dict[Stretch, int]


@dataclass(eq=False)
class Incident:
    verdict: Verdict
    stretch: Stretch
    seat: Seat | None
    who: Worker | Former  # As the latest attempt calls it.
    close_up: list[Sample] = field(default_factory=list)
    carried: bool = False  # It came with a checkpoint, and its steps are in no log here.
    pardon: tuple[Stretch, Entry] | None = None
    rollback: Entry | None = None
    fate: Fate = "open"
    counted: int = 0  # Steps of the latest model, from the first suspect one, in which its row had a part.
    exposed: str = ""  # Why it counted in full in some of them.

    def worker_in(self, stretch: Stretch) -> Worker | None:
        return None if self.seat is None else stretch.attempt.seats.get(self.seat)


def lineage_of(history: History) -> Lineage:
    """The stretches that made the latest model, each with the step at which the model left it."""
    lineage: Lineage = {}
    stretch, leaves = next(reversed(history.stretches), None), FOREVER
    while stretch is not None:
        lineage[stretch] = leaves
        leaves, stretch = stretch.begins, stretch.parent
    return dict(reversed(lineage.items()))


def find_incidents(history: History, lineage: Lineage) -> list[Incident]:
    found: list[Incident] = []
    known: set[tuple[object, ...]] = set()
    for stretch in history.stretches:
        seats = stretch.attempt.seat_of
        for entry in (entry for entry in stretch.entries if entry.agreed):
            carried = entry.kind == "resumed"
            for verdict in entry.verdicts:
                if not carried or _identity(verdict) not in known:
                    seat, who = seats.get(verdict.worker), history.who(stretch, verdict.worker)
                    found.append(Incident(verdict, stretch, seat, who, entry.close_up, carried))
            known.update(map(_identity, entry.verdicts))
            if entry.kind in ("pardoned", "rolled_back"):
                _settle(found, stretch, entry, lineage)
    for incident in found:
        incident.fate = _fate(incident, lineage, history)
    _count([incident for incident in found if incident.fate == "open"], lineage)
    return found


def _identity(verdict: Verdict) -> tuple[object, ...]:
    """A restart may give the worker another rank, but the rest of its verdict stays."""
    return verdict.since, verdict.step, verdict.reason, verdict.host, verdict.device


def _settle(incidents: list[Incident], stretch: Stretch, entry: Entry, lineage: Lineage) -> None:
    if entry.step >= lineage.get(stretch, FOREVER):
        return  # The job went back to before this.
    for incident in incidents:
        if incident.pardon is None and incident.worker_in(stretch) in entry.workers:
            if entry.kind == "pardoned":
                incident.pardon = stretch, entry
            else:
                incident.rollback = entry


def _fate(incident: Incident, lineage: Lineage, history: History) -> Fate:
    if incident.stretch not in lineage:
        order = history.stretches.index
        return "earlier" if order(incident.stretch) < order(next(iter(lineage))) else "behind"
    if lineage[incident.stretch] <= incident.verdict.since:
        return "behind"
    return "open" if incident.rollback is None else "rolled_back"


def _count(incidents: list[Incident], lineage: Lineage) -> None:
    for stretch, leaves in lineage.items():
        workers = {incident: incident.worker_in(stretch) for incident in incidents}
        here = {each: stretch.attempt.rows[who] for each, who in workers.items() if who is not None}
        if here:
            since = np.array([incident.verdict.since for incident in here], np.int64)
            until = np.array([min(each.pardon[1].step, leaves) if each.pardon else leaves for each in here])
            counts = stretch.steps.counted(np.array([*here.values()]), since, until)
            for incident, count in zip(here, counts.tolist(), strict=True):
                incident.counted += count
                incident.exposed = incident.exposed or (stretch.attempt.exposed if count else "")


def lasting(history: History, lineage: Lineage, *kinds: str) -> list[Entry]:
    """Such events of the steps that the latest model has in it."""
    kept: list[Entry] = []
    for stretch, entry in history.entries("rolled_back", *kinds):
        # A checkpoint at a step holds only the steps before it. Its note may be in one log alone.
        noted = entry.kind == "checkpoint"
        if entry.step - noted >= lineage.get(stretch, -1) or not (entry.agreed or noted):
            continue
        if entry.kind == "rolled_back":
            kept = [each for each in kept if each.step <= entry.to_step]
        else:
            kept.append(entry)
    return kept
