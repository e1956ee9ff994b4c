"""The facts that the answers and the advice rest on."""

import math
from dataclasses import dataclass
from typing import Self

from gradward._events import Worker
from gradward._report.history import History
from gradward._report.incidents import Incident, Lineage, find_incidents, lasting, lineage_of
from gradward._report.stretch import Attempt, Entry
from gradward._report.values import Former

ALARMS = ("loss_spike", "loss_plateau", "metric_drop", "metric_plateau", "diverged")
# Honest workers are left out now and then, for a step or a few. Less will do for one with a past.
_LASTING_SUSPICION, _RELAPSE = 20, 3


@dataclass(frozen=True)
class Suspect:
    """Not named, but suspect for long or by far."""

    who: Worker | Former
    since: int
    exposed: str


@dataclass(frozen=True)
class Findings:
    history: History
    lineage: Lineage
    incidents: list[Incident]
    alarms: list[Entry]  # Those about the latest model.
    suspects: list[Suspect]
    disputed: list[Entry]  # Verdicts that most of the logs lack.

    @classmethod
    def of(cls, history: History) -> Self:
        lineage = lineage_of(history)
        incidents = find_incidents(history, lineage)
        disputed = [entry for _, entry in history.entries("named") if not entry.agreed]
        alarms = lasting(history, lineage, *ALARMS)
        return cls(history, lineage, incidents, alarms, _suspects(history, lineage, incidents), disputed)

    @property
    def standing(self) -> list[Incident]:
        return [incident for incident in self.incidents if incident.pardon is None]

    @property
    def open(self) -> list[Incident]:
        return [incident for incident in self.standing if incident.fate == "open"]

    @property
    def blind(self) -> Attempt | None:
        """The latest attempt in which nobody could be named."""
        return next((attempt for attempt in reversed(self.history.attempts) if attempt.blind), None)

    @property
    def outvoted(self) -> list[Entry]:
        """The steps of the latest model's making that were refused, since too many rows were bad."""
        refusals = self.history.entries("refused")
        return [
            entry
            for stretch, entry in refusals
            if entry.error == "QuorumError" and entry.step < self.lineage.get(stretch, -1)
        ]

    @property
    def steps(self) -> int:
        return sum(stretch.steps.count for stretch in self.history.stretches)

    @property
    def altered(self) -> bool:
        return self.history.verification.status == "tampered"

    @property
    def unreadable(self) -> bool:
        """Whether records that no sound log holds may have been changed, removed or lost."""
        logs = self.history.verification.logs
        sound = sum(log.status != "tampered" and log.records > 0 for log in logs)
        return not self.history.stretches or (self.altered and 2 * sound <= len(logs))

    @property
    def observed(self) -> bool:
        return any(each.steps.last_loss is not None or each.metric.points for each in self.lineage)

    @property
    def broken_loss(self) -> bool:
        losses = [each.steps.last_loss for each in self.history.stretches[-1:]]
        return any(loss is not None and not math.isfinite(loss) for loss in losses)

    def latest(self, *kinds: str) -> list[Entry]:
        """The latest attempt's events of these kinds, the last of each."""
        attempts = self.history.attempts[-1:]
        found = {
            entry.kind: entry for each, entry in self.history.entries(*kinds) if each.attempt in attempts
        }
        return list(found.values())


def _suspects(history: History, lineage: Lineage, incidents: list[Incident]) -> list[Suspect]:
    found: dict[Worker | Former, Suspect] = {}
    for stretch, leaves in lineage.items():
        known = {each.worker_in(stretch) for each in incidents if each.fate in ("open", "rolled_back")}
        earlier = {each.worker_in(stretch) for each in incidents}
        for worker, row in stretch.attempt.rows.items():
            since = leaves if worker in known else stretch.steps.bursts.get(row, leaves)
            streak = int(stretch.steps.streak[row]) * (stretch is history.stretches[-1])
            if streak >= (_RELAPSE if worker in earlier else _LASTING_SUSPICION):
                since = min(since, stretch.ends - streak)
            if since < leaves:
                who = history.who(stretch, worker)
                found.setdefault(who, Suspect(who, since, stretch.attempt.exposed))
    for incident in incidents:
        if incident.pardon is None and incident.fate in ("open", "rolled_back"):
            found.pop(incident.who, None)
    return sorted(found.values(), key=lambda suspect: suspect.since)
