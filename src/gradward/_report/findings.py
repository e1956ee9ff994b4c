"""The facts that the answers and the advice rest on."""

import math
from dataclasses import dataclass
from typing import Self

from gradward._events import Worker
from gradward._report.history import History
from gradward._report.incidents import Incident, Lineage, find_incidents, lasting, lineage_of
from gradward._report.stretch import Entry

ALARMS = ("loss_spike", "loss_plateau", "metric_drop", "metric_plateau", "diverged")
_LASTING_SUSPICION = 20  # Honest workers are left out now and then, for a step or a few.


@dataclass(frozen=True)
class Findings:
    history: History
    lineage: Lineage
    incidents: list[Incident]
    alarms: list[Entry]  # Those about the latest model.
    suspects: dict[Worker, int]  # Not named, but suspect from that step to the end.
    disputed: list[Entry]  # Verdicts that most of the logs lack.

    @classmethod
    def of(cls, history: History) -> Self:
        lineage = lineage_of(history)
        incidents = find_incidents(history, lineage)
        disputed = [entry for _, entry in history.entries("named") if not entry.agreed]
        alarms = lasting(history, lineage, *ALARMS)
        return cls(history, lineage, incidents, alarms, _suspects(history, incidents), disputed)

    @property
    def standing(self) -> list[Incident]:
        return [incident for incident in self.incidents if incident.fate != "pardoned"]

    @property
    def open(self) -> list[Incident]:
        return [incident for incident in self.incidents if incident.fate == "open"]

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


def _suspects(history: History, incidents: list[Incident]) -> dict[Worker, int]:
    if not history.stretches:
        return {}
    last = history.stretches[-1]
    named = {incident.worker_in(last) for incident in incidents if incident.fate in ("open", "rolled_back")}
    streaks = zip(last.attempt.rows, last.steps.streak.tolist(), strict=True)
    return {who: last.ends - n for who, n in streaks if n >= _LASTING_SUSPICION and who not in named}
