"""The two engines of a masked job: one compares the groups' means, and one keeps the workers' verdicts."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from gradward._base.text import listed
from gradward._core.aggregation.rows import Rows
from gradward._core.guard.engine import Engine
from gradward._core.guard.policy import ExclusionPolicy
from gradward._core.guard.roster import NOT_FINITE
from gradward._core.guard.step import PendingStep, StepInputs
from gradward._core.guard.tally import Tally, is_due
from gradward._server.secure_aggregation.grouping import (
    Groups,
)

_LEFT_OUT = {
    "outlier": "was {times:g} times as long as is typical",
    "left_out": "has been left out of {steps} of the last {of} steps",
}


@dataclass(frozen=True)
class _GroupPolicy(ExclusionPolicy):
    """Reports a group's bad mean as the event `bad_group`."""

    groups: Groups

    def has_room_for(self, position: int) -> bool:
        """A group is never named, since most of its members may be honest."""
        return False

    def _report(self, kind: str, position: int, **data: object) -> None:
        if kind in _LEFT_OUT:
            group = self.groups[position]
            message = (
                f"At step {self.step}, the mean gradient of the group {listed(list(map(repr, group)))} "
                f"{_LEFT_OUT[kind].format(**data)}. Masks hide which member is the cause."
            )
            self.roster.tell("bad_group", self.step, message, (), {"group": group, "sign": kind, **data})


class _WorkerPolicy(ExclusionPolicy):
    """Also names workers that keep withholding a gradient because it is not finite."""

    def note_withheld(self, names: Collection[str], tally: Tally) -> None:
        """Count the workers that say that their values are not finite. Once may be a bad sample."""
        senders = self.roster.flags(map(self.settings.workers.index, names))
        new = tally.count_not_finite(senders & ~self.roster.flags(self.roster.verdicts), self.step)
        for position in np.flatnonzero(new).tolist():
            count = int(tally.not_finite[position])
            if tally.repeats_faults(position) and self.has_room_for(position):
                reason = f"it says that its values are not finite, as on {count - 1} steps before"
                self.name(position, int(tally.fault_since[position]), NOT_FINITE, reason, ())
            elif is_due(count):
                self._report(NOT_FINITE, position, count=count)


class GroupEngine(Engine):
    """An engine whose workers are groups. It can leave a group out of a step, but never names one."""

    groups: Groups

    def policy(self, step: int) -> ExclusionPolicy:
        return _GroupPolicy(self.settings, self.roster, self.detector, self.parameters, step, self.groups)


class WorkerEngine(Engine):
    """The engine of the workers, which never sees their gradients. Its steps are those of `group_engine`."""

    group_engine: GroupEngine

    def policy(self, step: int) -> _WorkerPolicy:
        return _WorkerPolicy(self.settings, self.roster, self.detector, None, step)

    def begin(self, rows: Rows, inputs: StepInputs) -> PendingStep:
        self.tally.begin_step()
        return self.group_engine.begin(rows, inputs)
