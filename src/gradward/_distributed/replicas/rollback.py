"""Takes snapshots as the job goes, and returns to one when a named worker's gradients are in the model.

Every decision rests on what all ranks know alike, so they need not talk.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn
from torch.optim import Optimizer

from gradward._base.events import Verdict
from gradward._base.text import listed
from gradward._core.arrays import lower_median
from gradward._core.guard import readings
from gradward._core.guard.engine import Engine
from gradward._core.guard.monitor import Monitor
from gradward._core.guard.step import Outcome
from gradward._distributed.replicas.exposure import Exposure
from gradward._distributed.replicas.snapshots import Snapshot

# The run may end at any step, and its schedule does not go back. Training is measured as the sum of the
# learning rates. A rollback keeps this share of it,
_LEAST_KEPT = 1 / 3
# or this one, once the rate has fallen below the next share of what it was in the steps to be undone.
_LEAST_KEPT_LATE, _DECAYED = 0.9, 0.75


@dataclass(frozen=True)
class _Point:
    snapshot: Snapshot
    training: float
    updates: int

    @property
    def step(self) -> int:
        return self.snapshot.step


@dataclass
class _Return:
    point: _Point
    verdicts: list[Verdict]
    complete: bool
    done: bool = False


class Rollback:
    def __init__(self, module: nn.Module, optimizers: Sequence[Optimizer], keep: int, every: int) -> None:
        self._module, self._optimizers, self._keep, self._every = module, optimizers, keep, every
        self.forget()

    def forget(self) -> None:
        self._points: list[_Point] = []
        self._onset: _Point | None = None  # From just before a suspect's gradient counted, unbounded.
        self._due = self._onset_due = False
        self._return: _Return | None = None
        self._exposure: Exposure | None = None
        self._handled: set[Verdict] = set()
        # What the model holds, apart from the step under way.
        self._training, self._updates, self._step, self._rate = 0.0, 0, -1, 0.0

    def plan(self, engine: Engine, monitor: Monitor, outcome: Outcome, absent: bool) -> None:
        """After each judged backward pass. The optimizer's hooks then act on it."""
        step, self._due, self._onset_due = engine.steps - 1, False, False
        self._count(step, lower_median(monitor.table(outcome)[outcome.present, readings.RATE]))
        exposure = self._exposure = self._exposure or Exposure(engine.n, step)
        unbounded = exposure.note(engine, outcome, step)
        fresh = {at: each for at, each in engine.roster.verdicts.items() if each.step == step}
        wanted = {
            verdict: (to_step, exposure.is_wrecked_by(position, verdict))
            for position, verdict in fresh.items()
            if verdict not in self._handled
            and (to_step := exposure.clean_step(position, verdict)) is not None
        }
        self._handled = set(fresh.values())
        if wanted:
            self._plan_return(engine, monitor, wanted, step)
        if absent and self._return is not None:  # This rank takes the others' weights when Join ends.
            self._return.done = True
        suspects = exposure.suspects(engine, step)
        if not suspects:
            self._onset = None
        if outcome.present.all() and self._return is None:
            ripe = not self._points or step - self._points[-1].step >= self._every
            self._due = ripe and self._make_room(suspects)
            self._onset_due = unbounded and self._onset is None

    def before_update(self) -> None:
        if self._due or self._onset_due:
            point = _Point(
                Snapshot(self._step, self._module, self._optimizers), self._training, self._updates
            )
            if self._due:
                self._points.append(point)
            if self._onset_due:
                self._onset = point
            self._due = self._onset_due = False

    def after_update(self, engine: Engine) -> None:
        """Once for each optimizer that steps, since a later one would otherwise step from the snapshot."""
        if (way := self._return) is None:
            return
        way.point.snapshot.restore(self._module, self._optimizers)
        if not way.done:
            way.done, to_step, step = True, way.point.step, engine.steps - 1
            message = (
                f"At step {step}, the model and the optimizer were rolled back to step {to_step}, from "
                f"before worker {_spell(way.verdicts)} was suspect."
            )
            if not way.complete:
                message += (
                    " A quiet attack may have begun earlier, but no older snapshot is kept, or going back to "
                    "it would lose too much of the run."
                )
            data = {"to_step": to_step, "complete": way.complete}
            engine.roster.tell("rolled_back", step, message, _positions(engine, way.verdicts), data)

    def _count(self, step: int, rate: float) -> None:
        rate = rate if 0 <= rate < np.inf else 0.0
        if self._step < 0:  # A resumed job's earlier rates are not known.
            self._training, self._updates = step * rate, step
        elif self._return is not None and self._return.done:
            self._training, self._updates = self._return.point.training, self._return.point.updates
            self._return = None
        elif step > self._step:
            self._training, self._updates = self._training + self._rate, self._updates + 1
        self._step, self._rate = step, rate

    def _plan_return(
        self, engine: Engine, monitor: Monitor, wanted: dict[Verdict, tuple[int, bool]], step: int
    ) -> None:
        """`wanted` has, for each verdict, the step to return to and whether the model is lost otherwise."""
        points = sorted([*self._points, *filter(None, [self._onset])], key=lambda each: each.step)
        chosen: dict[Verdict, _Point] = {}
        for verdict, (to_step, wrecked) in wanted.items():
            before = [each for each in points if each.step <= verdict.since]
            fit = [each for each in before if self._can_afford(each)] or (before[-1:] if wrecked else [])
            if fit:
                chosen[verdict] = _up_to(fit, to_step)
                continue
            cause = "going back to a snapshot" if before else "no snapshot is"
            cause += f" from before worker {_spell([verdict])} was suspect"
            cause += " would lose too much of the run" if before else ""
            message = (
                f"At step {step}, {cause}, so its updates stay in the model. To be rid of them, resume from "
                "guard.last_clean_checkpoint()."
            )
            engine.roster.tell("no_snapshot", step, message, _positions(engine, [verdict]))
        if not chosen:
            return
        waiting = self._return
        point = min([*chosen.values(), *([waiting.point] if waiting else [])], key=lambda each: each.step)
        complete = all(point.step <= wanted[each][0] for each in chosen) and (not waiting or waiting.complete)
        self._points = [each for each in self._points if each.step <= point.step]
        self._return, self._onset = (
            _Return(point, [*(waiting.verdicts if waiting else []), *chosen], complete),
            None,
        )
        monitor.checkpoint_history.roll_back(point.step, chosen)
        monitor.loss_monitor.reset_baseline()

    def _can_afford(self, point: _Point) -> bool:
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


def _up_to(points: Sequence[_Point], step: int) -> _Point:
    """The latest from no later than `step`, or else the oldest."""
    return next((each for each in reversed(points) if each.step <= step), points[0])


def _spell(verdicts: Sequence[Verdict]) -> str:
    return listed([repr(each.worker) for each in verdicts])


def _positions(engine: Engine, verdicts: Sequence[Verdict]) -> list[int]:
    return [engine.settings.workers.index(each.worker) for each in verdicts]
