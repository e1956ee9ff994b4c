"""Takes snapshots as the job goes, and returns to one when a named worker's gradients are in the model.

Every decision rests on facts that all ranks share, so it takes no communication.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn
from torch.optim import Optimizer

from gradward._base.events import Verdict
from gradward._base.text import listed
from gradward._core import RATE, Engine, Monitor, Outcome, lower_median
from gradward._distributed.replicas.snapshots import Snapshot

_MARGIN = 100  # Twice what the detector's slowest average remembers.
_NOT_GRADIENTS = ("overflow", "weights")
_ISOLATED = ("bursts", "not_finite")  # Verdicts on single steps, between which the gradients were normal.
# Where data may differ, a small attack is only weighted down. An average discount this large is a sign of
# one.
_DISCOUNTED, _DECAY = 0.2, 0.95

# The run may end at any step, and its schedule does not go back. Training is measured as the sum of the
# learning rates. A rollback keeps this share of it,
_LEAST_KEPT = 1 / 3
# or this one, once the rate has fallen below the next share of what it was in the steps to be undone.
_LEAST_KEPT_LATE, _DECAYED = 0.9, 0.75


class Exposure:
    """Tracks whether a named worker's bad gradients are in the model, and since when.

    A worker whose gradients suddenly become outliers is left out from its first bad step, which leaves
    nothing to undo. One that the detector finds by its averages has counted for some time before it was
    suspect.
    """

    def __init__(self, n: int, first: int) -> None:
        self._first = first
        self._counted = np.full(n, -1)  # The last step in which each worker's gradient counted,
        self._unbounded = np.full(n, -1)  # and the last in which an outlier of its did.
        self._abrupt = np.full(n, -1)  # The start of its last suspicion that came without warning,
        self._gradual = np.full(n, -1)  # and of the last that built up.
        self._discount = np.zeros(n)

    def note(self, engine: Engine, outcome: Outcome, step: int) -> bool:
        """Returns whether a suspect's gradient has counted in full, as under rule `mean`."""
        counted, assessment = outcome.weights > 0, outcome.measured.assessment
        if assessment is None:
            self._counted[counted] = step
            return False
        workers, out = assessment.workers, assessment.weights == 0
        outlying = assessment.outlying | assessment.sizes.jumped
        begins = out & (engine.detector.standing.since[workers] == step)
        abrupt = outlying & (self._discount[workers] < _DISCOUNTED)
        self._abrupt[workers[begins & abrupt]] = self._gradual[workers[begins & ~abrupt]] = step
        change = 1 - assessment.weights - self._discount[workers]
        self._discount[workers[~out]] += (1 - _DECAY) * change[~out]
        if engine.settings.rule.name != "mean":  # The other rules outvote what the detector would leave out.
            counted[workers[out]] = False
        self._counted[counted] = step
        self._unbounded[workers[out & outlying & counted[workers]]] = step
        return bool((out & counted[workers]).any())

    def clean_step(self, position: int, verdict: Verdict) -> int | None:
        """The last step that this worker is unlikely to have spoilt, or None if it has spoilt none."""
        since = verdict.since
        if verdict.kind in _NOT_GRADIENTS:
            return None
        counted = self._counted[position] >= since and verdict.kind not in _ISOLATED
        if self._abrupt[position] == since > self._gradual[position]:
            return since if counted or self.has_unbounded_update(position, verdict) else None
        # A suspicion from before a restart may have built up too.
        unknown = since < self._first and verdict.kind not in _ISOLATED
        if counted or unknown or self._gradual[position] == since:
            return _before(since, verdict.step)
        return None

    def has_unbounded_update(self, position: int, verdict: Verdict) -> bool:
        """Whether an outlier of this worker's has reached the model at full length."""
        return bool(self._unbounded[position] >= verdict.since)

    @staticmethod
    def suspects(engine: Engine, step: int) -> list[int]:
        """For each present suspect, the earliest step that a verdict now could ask for."""
        counts = engine.detector.standing
        return [_before(int(since), step) for since in counts.since[(counts.until > step) & ~engine.named]]


def _before(since: int, step: int) -> int:
    """The longer a suspect took to be named, the smaller its attack, and the earlier that may have begun."""
    return max(since - _MARGIN - (step - since), 0)


@dataclass(frozen=True)
class _RestorePoint:
    """A snapshot, with the training (the sum of the learning rates) and the updates that it holds."""

    snapshot: Snapshot
    training: float
    updates: int

    @property
    def step(self) -> int:
        return self.snapshot.step


@dataclass
class _PendingRollback:
    """A rollback that is decided, and that the next optimizer step carries out."""

    point: _RestorePoint
    verdicts: list[Verdict]
    complete: bool  # Whether it goes back as far as the verdicts ask.
    done: bool = False


class Rollback:
    """Decides when to take a snapshot and when to restore one, and does so around the optimizer's step."""

    def __init__(self, module: nn.Module, optimizers: Sequence[Optimizer], keep: int, every: int) -> None:
        self._module, self._optimizers, self._keep, self._every = module, optimizers, keep, every
        self.forget()

    def forget(self) -> None:
        self._points: list[_RestorePoint] = []
        self._onset: _RestorePoint | None = None  # From just before a suspect's gradient counted, unbounded.
        self._due = self._onset_due = False
        self._pending: _PendingRollback | None = None
        self._exposure: Exposure | None = None
        self._handled: set[Verdict] = set()
        # What the model holds, apart from the step under way.
        self._training, self._updates, self._step, self._rate = 0.0, 0, -1, 0.0

    def plan(self, engine: Engine, monitor: Monitor, outcome: Outcome, absent: bool) -> None:
        """After each judged backward pass. The optimizer's hooks then act on it."""
        step, self._due, self._onset_due = engine.steps - 1, False, False
        self._count(step, lower_median(monitor.table(outcome)[outcome.present, RATE]))
        exposure = self._exposure = self._exposure or Exposure(engine.n, step)
        unbounded = exposure.note(engine, outcome, step)
        fresh = {at: each for at, each in engine.roster.verdicts.items() if each.step == step}
        wanted = {
            verdict: (to_step, exposure.has_unbounded_update(position, verdict))
            for position, verdict in fresh.items()
            if verdict not in self._handled
            and (to_step := exposure.clean_step(position, verdict)) is not None
        }
        self._handled = set(fresh.values())
        if wanted:
            self._plan_rollback(engine, monitor, wanted, step)
        if absent and self._pending is not None:  # This rank takes the others' weights when Join ends.
            self._pending.done = True
        suspects = exposure.suspects(engine, step)
        if not suspects:
            self._onset = None
        if outcome.present.all() and self._pending is None:
            interval_passed = not self._points or step - self._points[-1].step >= self._every
            self._due = interval_passed and self._make_room(suspects)
            self._onset_due = unbounded and self._onset is None

    def before_update(self) -> None:
        if self._due or self._onset_due:
            point = _RestorePoint(
                Snapshot(self._step, self._module, self._optimizers), self._training, self._updates
            )
            if self._due:
                self._points.append(point)
            if self._onset_due:
                self._onset = point
            self._due = self._onset_due = False

    def after_update(self, engine: Engine) -> None:
        """Once for each optimizer that steps, since a later one would otherwise step from the snapshot."""
        if (pending := self._pending) is None:
            return
        pending.point.snapshot.restore(self._module, self._optimizers)
        if not pending.done:
            pending.done, to_step, step = True, pending.point.step, engine.steps - 1
            message = (
                f"At step {step}, the model and the optimizer were rolled back to step {to_step}, from "
                f"before worker {_format_workers(pending.verdicts)} was suspect."
            )
            if not pending.complete:
                message += (
                    " A small attack may have begun earlier, but no older snapshot is kept, or going back to "
                    "it would lose too much of the run."
                )
            data = {"to_step": to_step, "complete": pending.complete}
            engine.roster.emit("rolled_back", step, message, _positions(engine, pending.verdicts), data)

    def _count(self, step: int, rate: float) -> None:
        rate = rate if 0 <= rate < np.inf else 0.0
        if self._step < 0:  # A resumed job's earlier rates are not known.
            self._training, self._updates = step * rate, step
        elif self._pending is not None and self._pending.done:
            self._training, self._updates = self._pending.point.training, self._pending.point.updates
            self._pending = None
        elif step > self._step:
            self._training, self._updates = self._training + self._rate, self._updates + 1
        self._step, self._rate = step, rate

    def _plan_rollback(
        self, engine: Engine, monitor: Monitor, wanted: dict[Verdict, tuple[int, bool]], step: int
    ) -> None:
        """`wanted` has, for each verdict, the step to return to and whether the model is lost otherwise."""
        points = sorted([*self._points, *filter(None, [self._onset])], key=lambda each: each.step)
        chosen: dict[Verdict, _RestorePoint] = {}
        for verdict, (to_step, unbounded) in wanted.items():
            before = [each for each in points if each.step <= verdict.since]
            fit = [each for each in before if self._can_afford(each)] or (before[-1:] if unbounded else [])
            if fit:
                chosen[verdict] = _up_to(fit, to_step)
                continue
            cause = "going back to a snapshot" if before else "no snapshot is"
            cause += f" from before worker {_format_workers([verdict])} was suspect"
            cause += " would lose too much of the run" if before else ""
            message = (
                f"At step {step}, {cause}, so its updates stay in the model. To be rid of them, resume from "
                "guard.last_clean_checkpoint()."
            )
            engine.roster.emit("no_snapshot", step, message, _positions(engine, [verdict]))
        if not chosen:
            return
        waiting = self._pending
        point = min([*chosen.values(), *([waiting.point] if waiting else [])], key=lambda each: each.step)
        complete = all(point.step <= wanted[each][0] for each in chosen) and (not waiting or waiting.complete)
        self._points = [each for each in self._points if each.step <= point.step]
        self._pending = _PendingRollback(point, [*(waiting.verdicts if waiting else []), *chosen], complete)
        self._onset = None
        monitor.checkpoint_history.roll_back(point.step, chosen)
        monitor.loss_monitor.reset_baseline()

    def _can_afford(self, point: _RestorePoint) -> bool:
        """Whether going back to it keeps enough of the run."""
        lost, updates = self._training - point.training, self._updates - point.updates
        decayed = self._rate * updates < _DECAYED * lost
        return point.training >= (_LEAST_KEPT_LATE if decayed else _LEAST_KEPT) * self._training

    def _make_room(self, wanted: Sequence[int]) -> bool:
        """Drop the oldest snapshot, unless a present suspect's verdict would need it."""
        if len(self._points) < self._keep:
            return True
        fit = [each for each in self._points if self._can_afford(each)]
        needed = _up_to(fit, min(wanted)) if wanted and fit else None
        if (spare := next((each for each in self._points if each is not needed), None)) is not None:
            self._points.remove(spare)
        return spare is not None


def _up_to(points: Sequence[_RestorePoint], step: int) -> _RestorePoint:
    """The latest from no later than `step`, or else the oldest."""
    return next((each for each in reversed(points) if each.step <= step), points[0])


def _format_workers(verdicts: Sequence[Verdict]) -> str:
    return listed([repr(each.worker) for each in verdicts])


def _positions(engine: Engine, verdicts: Sequence[Verdict]) -> list[int]:
    return [engine.settings.workers.index(each.worker) for each in verdicts]
