"""The facts that the answers and the advice rest on."""

import math
from dataclasses import dataclass
from typing import Self

from gradward._base.events import Worker
from gradward._evidence.report.coverage import BlindSpot, blind_spots
from gradward._evidence.report.history import History
from gradward._evidence.report.incidents import Incident, Lineage, find_incidents, lasting, lineage_of
from gradward._evidence.report.segments import Attempt, LoggedEvent, Segment
from gradward._evidence.report.steps import StepStats
from gradward._evidence.report.values import FormerWorker
from gradward._evidence.report.worker_totals import LeftOut, left_out

ALARMS = ("loss_spike", "loss_plateau", "metric_drop", "metric_plateau", "diverged")
# Honest workers are left out now and then, for a step or a few. Fewer count if it was named before.
_LASTING_SUSPICION, _RELAPSE = 20, 3
_SHORT_RUN = 50
_FEWEST_READINGS = 3
_BLOWN_UP = 10  # Times the first loss.
# Events about one worker that the guard has not named.
_AGAINST_A_WORKER = ("outlier", "left_out", "not_finite", "differs")


@dataclass(frozen=True)
class Suspect:
    """A worker that was not named, but was suspect for long or by far.

    `message` is the guard's latest event about that. One that `differs` stayed in, and may have differed long
    before `since`.
    """

    who: Worker | FormerWorker
    since: int
    exposed: str
    message: str = ""
    differs: bool = False


@dataclass(frozen=True)
class Findings:
    """What a history shows: verdicts, alarms, suspects, and the steps that nothing checked."""

    history: History
    lineage: Lineage
    incidents: list[Incident]
    alarms: list[LoggedEvent]  # Those about the latest model.
    suspects: list[Suspect]
    disputed: list[LoggedEvent]  # Verdicts that most of the logs lack.
    blind_spots: list[BlindSpot]
    left_out: list[LeftOut]

    @classmethod
    def of(cls, history: History) -> Self:
        lineage = lineage_of(history)
        incidents = find_incidents(history, lineage)
        disputed = [entry for _, entry in history.entries("named") if not entry.agreed]
        alarms = lasting(history, lineage, *ALARMS)
        suspects, unseen = _suspects(history, lineage, incidents), blind_spots(history, lineage)
        return cls(history, lineage, incidents, alarms, suspects, disputed, unseen, left_out(history))

    @property
    def unpardoned(self) -> list[Incident]:
        return [incident for incident in self.incidents if incident.pardon is None]

    @property
    def open(self) -> list[Incident]:
        return [incident for incident in self.unpardoned if incident.fate == "open"]

    @property
    def blind(self) -> Attempt | None:
        """The latest attempt in which nobody could be named."""
        stepped = {each.attempt for each in self.history.segments if each.steps.count}
        blind = (each for each in reversed(self.history.attempts) if each.blind)
        return next((each for each in blind if each in stepped or each.mode == "off"), None)

    @property
    def outvoted(self) -> list[LoggedEvent]:
        """The steps of the latest model's making that were refused, since too many gradients were bad."""
        refusals = self.history.entries("refused")
        return [
            entry
            for segment, entry in refusals
            if entry.error == "QuorumError" and entry.step < self.lineage.get(segment, -1)
        ]

    @property
    def differing(self) -> list[Suspect]:
        return [suspect for suspect in self.suspects if suspect.differs]

    @property
    def steps(self) -> int:
        return sum(segment.steps.count for segment in self.history.segments)

    @property
    def altered(self) -> bool:
        return self.history.verification.status == "tampered"

    @property
    def unreadable(self) -> bool:
        """Whether records that no sound log holds may have been changed, removed or lost."""
        logs = self.history.verification.logs
        sound = sum(log.status != "tampered" and log.records > 0 for log in logs)
        replaced = {one.log for one in self.history.verification.problems if one.kind == "replaced"}
        if replaced - {log.name for log in logs}:  # By logs of other names, which are sound in themselves.
            return True
        return not self.history.segments or (self.altered and 2 * sound <= len(logs))

    @property
    def observed(self) -> bool:
        return any(each.steps.last_loss is not None or each.metric.points for each in self.lineage)

    @property
    def watched_until(self) -> int | None:
        """The last step with a loss or a metric, if those are too few to speak for the latest model."""
        readings = sum(each.steps.losses + len(each.metric.points) for each in self.lineage)
        last = max(
            min(max([each.steps.last_watched, *(step for step, _ in each.metric.points)]), leaves)
            for each, leaves in self.lineage.items()
        )
        begins, ends = next(iter(self.lineage)).begins, self.history.segments[-1].ends
        return max(last, 0) if readings < _FEWEST_READINGS or 2 * (ends - 1 - last) > ends - begins else None

    @property
    def is_proven(self) -> bool:
        """Whether all of the record is here, and it is known who wrote it."""
        verification = self.history.verification
        return verification.ok and verification.authenticated and verification.whole

    @property
    def failures(self) -> list[LoggedEvent]:
        """A server's reports that the job diverged or made no progress."""
        return [entry for entry in self.latest("job_failed") if entry.agreed]

    @property
    def broken_loss(self) -> bool:
        losses = [each.steps.last_loss for each in self.history.segments[-1:]]
        return any(loss is not None and not math.isfinite(loss) for loss in losses)

    @property
    def blown_up(self) -> tuple[float, float] | None:
        """The first and the last loss, if it ends far above its start. Alarms miss that in a short run."""
        watched = [each.steps for each in self.lineage if each.steps.losses]
        if not watched or min(each.lowest_loss for each in watched) <= 0:  # Then a ratio means nothing.
            return None
        first, last = watched[0].first_loss, watched[-1].last_losses
        return (first, last[-1]) if min(last) > _BLOWN_UP * first else None

    def ever(self, *kinds: str) -> list[LoggedEvent]:
        """Any attempt's events of these kinds, the last of each. A restart does not explain them."""
        return list({entry.kind: entry for _, entry in self.history.entries(*kinds)}.values())

    def latest(self, *kinds: str) -> list[LoggedEvent]:
        """The latest attempt's events of these kinds, the last of each."""
        attempts = self.history.attempts[-1:]
        found = {
            entry.kind: entry for each, entry in self.history.entries(*kinds) if each.attempt in attempts
        }
        return list(found.values())


def _suspects(history: History, lineage: Lineage, incidents: list[Incident]) -> list[Suspect]:
    found: dict[Worker | FormerWorker, Suspect] = {}
    for segment, leaves in lineage.items():
        known = {each.worker_in(segment) for each in incidents if each.fate in ("open", "rolled_back")}
        earlier = {each.worker_in(segment) for each in incidents}
        for worker, position in segment.attempt.positions.items():
            since = leaves if worker in known else segment.steps.bursts.get(position, leaves)
            streak = int(segment.steps.streak[position]) * (segment is history.segments[-1])
            if streak >= (_RELAPSE if worker in earlier else _LASTING_SUSPICION):
                since = min(since, segment.ends - streak)
            elif worker not in earlier and _often_suspect(segment.steps, position):
                since = min(since, segment.steps.first_suspected[position])
            if since < leaves:
                who = history.who(segment, worker)
                found.setdefault(who, Suspect(who, since, segment.attempt.exposed))
    for segment, entry in history.entries(*_AGAINST_A_WORKER):
        exposed = segment.attempt.exposed * (entry.step < lineage.get(segment, -1))
        for who in (history.who(segment, worker) for worker in entry.workers if entry.agreed):
            if not any(each.who == who and _covers(each, segment, entry) for each in incidents):
                since = max(entry.step + 1 - entry.span, 0)
                old = found.get(who, Suspect(who, since, exposed))
                differs = entry.kind == "differs"
                message = old.message if old.differs and not differs else entry.message  # It has the remedy.
                found[who] = Suspect(who, min(old.since, since), old.exposed, message, old.differs or differs)
    for incident in incidents:
        if incident.pardon is None and incident.fate in ("open", "rolled_back"):
            found.pop(incident.who, None)
    return sorted(found.values(), key=lambda suspect: suspect.since)


def _often_suspect(steps: StepStats, position: int) -> bool:
    times = int(steps.suspected[position])
    return times >= _RELAPSE and times > steps.count / (2 if steps.count < _SHORT_RUN else 5)


def _covers(incident: Incident, segment: Segment, entry: LoggedEvent) -> bool:
    """Whether the verdict on a worker accounts for this event about it. What follows a pardon is new."""
    if incident.pardon is None:
        return True
    pardoned_in, pardon = incident.pardon
    then = pardoned_in.attempt.number, pardoned_in.resumptions, pardon.step
    return (segment.attempt.number, segment.resumptions, entry.step) < then
