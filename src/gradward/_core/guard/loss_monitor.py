"""Watches the model through the loss and the metric that most workers report."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from gradward._base.events import Event
from gradward._core.arrays import Flags, Floats
from gradward._core.detection.curves import Alarm, LossWatch, MetricWatch
from gradward._core.guard import readings
from gradward._core.guard.roster import Roster


@dataclass(frozen=True)
class Heard:
    loss: float | None = None
    rate: float | None = None
    metric: Event | None = None


@dataclass
class LossMonitor:
    """Every rank hears the same table, so all raise the same alarms."""

    loss: LossWatch = field(default_factory=LossWatch)
    metric: MetricWatch = field(default_factory=MetricWatch)
    # Once a majority has reported one of these, a minority's word on it counts for nothing.
    loss_voted: bool = False
    metric_voted: bool = False

    def state(self) -> dict[str, Any]:
        return {**vars(self), "loss": self.loss.state(), "metric": self.metric.state()}

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Self:
        watches = LossWatch.restored(state["loss"]), MetricWatch.restored(state["metric"])
        return cls(*watches, bool(state["loss_voted"]), bool(state["metric_voted"]))

    def reset_baseline(self) -> None:
        self.loss.reset_baseline()
        self.metric.reset_baseline()

    def hear(self, table: Floats, voters: Flags, roster: Roster, step: int) -> Heard:
        """`table` has a line of readings for each worker."""
        lines = table[voters]
        if not len(lines):
            return Heard()
        rate = _positive(_middle(lines[:, readings.RATE]))
        return Heard(
            self._hear_loss(lines, rate, roster, step), rate, self._hear_metric(lines, rate, roster, step)
        )

    def _hear_loss(self, lines: Floats, rate: float | None, roster: Roster, step: int) -> float | None:
        given = lines[lines[:, readings.LOSS_COUNT] > 0]
        if 2 * len(given) <= len(lines):
            if len(given) and not self.loss_voted:
                roster.notice("few_losses", step, count=len(given))
            return None
        self.loss_voted = True
        loss = _middle(given[:, readings.LOSS] / given[:, readings.LOSS_COUNT])
        _sound(
            self.loss.observe(step, loss, rate, _finite(_middle(given[:, readings.LOSS_CHANCE]))),
            roster,
            step,
        )
        return loss

    def _hear_metric(self, lines: Floats, rate: float | None, roster: Roster, step: int) -> Event | None:
        given = lines[lines[:, readings.METRIC_SIGN] != 0]
        voted = 2 * len(given) > len(lines)
        if not len(given) or (self.metric_voted and not voted):
            return None
        if voted and not self.metric_voted:
            self.metric = MetricWatch()  # What a minority said is no yardstick for the majority.
        self.metric_voted = voted
        event = metric_event(given, len(lines), step)
        data = event.data
        alarm = self.metric.observe(step, data["value"], data["lower_is_better"], data["chance"], rate)
        _sound(
            alarm, roster, step, "" if voted else f" That is the word of {len(given)} of {len(lines)} ranks."
        )
        return event


def metric_event(given: Floats, voters: int, step: int) -> Event:
    value = _middle(given[:, readings.METRIC])
    data = {
        "value": value,
        "lower_is_better": _middle(given[:, readings.METRIC_SIGN]) < 0,
        "chance": _finite(_middle(given[:, readings.METRIC_CHANCE])),
        "reporters": len(given),
        "of": voters,
    }
    return Event("metric", step, f"At step {step}, the validation metric is {value:.6g}.", data=data)


def _sound(alarm: Alarm | None, roster: Roster, step: int, caveat: str = "") -> None:
    if alarm is not None:
        roster.tell(
            alarm.kind, step, alarm.message + caveat, data={"value": alarm.value, "expected": alarm.expected}
        )


def _middle(values: Floats) -> float:
    """The lower median. NaN sorts last, so it takes half of the values to bring one about."""
    return float(np.sort(values)[(len(values) - 1) // 2])


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _positive(value: float) -> float | None:
    return value if 0 < value < math.inf else None
