"""Watches the model through the loss and the metric that most workers report."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from gradward._base.events import Event
from gradward._core.arrays import Flags, Floats, lower_median
from gradward._core.detection.curves import Alarm, LossWatch, MetricWatch
from gradward._core.guard import readings
from gradward._core.guard.roster import Roster


@dataclass(frozen=True)
class Medians:
    """The medians of what the workers reported in one step."""

    loss: float | None = None
    rate: float | None = None
    metric: Event | None = None


@dataclass
class LossMonitor:
    """Raises alarms on the workers' median loss and metric. All ranks get the same table, and alarms."""

    loss: LossWatch = field(default_factory=LossWatch)
    metric: MetricWatch = field(default_factory=MetricWatch)
    # Once a majority has reported one of these, reports by a minority are ignored.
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

    def observe(self, table: Floats, voters: Flags, roster: Roster, step: int) -> Medians:
        """`table` has a line of readings for each worker."""
        lines = table[voters]
        if not len(lines):
            return Medians()
        rate = _positive(lower_median(lines[:, readings.RATE]))
        return Medians(
            self._observe_loss(lines, rate, roster, step),
            rate,
            self._observe_metric(lines, rate, roster, step),
        )

    def _observe_loss(self, lines: Floats, rate: float | None, roster: Roster, step: int) -> float | None:
        given = lines[lines[:, readings.LOSS_COUNT] > 0]
        if 2 * len(given) <= len(lines):
            if len(given) and not self.loss_voted:
                roster.emit_once("few_losses", step, count=len(given))
            return None
        self.loss_voted = True
        loss = lower_median(given[:, readings.LOSS] / given[:, readings.LOSS_COUNT])
        _emit_alarm(
            self.loss.observe(step, loss, rate, _finite(lower_median(given[:, readings.LOSS_CHANCE]))),
            roster,
            step,
        )
        return loss

    def _observe_metric(self, lines: Floats, rate: float | None, roster: Roster, step: int) -> Event | None:
        given = lines[lines[:, readings.METRIC_SIGN] != 0]
        voted = 2 * len(given) > len(lines)
        if not len(given) or (self.metric_voted and not voted):
            return None
        if voted and not self.metric_voted:
            self.metric = MetricWatch()  # What a minority reported is no baseline for the majority.
        self.metric_voted = voted
        event = metric_event(given, len(lines), step)
        data = event.data
        alarm = self.metric.observe(step, data["value"], data["lower_is_better"], data["chance"], rate)
        _emit_alarm(
            alarm, roster, step, "" if voted else f" Only {len(given)} of {len(lines)} ranks reported it."
        )
        return event


def metric_event(given: Floats, voters: int, step: int) -> Event:
    value = lower_median(given[:, readings.METRIC])
    data = {
        "value": value,
        "lower_is_better": lower_median(given[:, readings.METRIC_SIGN]) < 0,
        "chance": _finite(lower_median(given[:, readings.METRIC_CHANCE])),
        "reporters": len(given),
        "of": voters,
    }
    return Event("metric", step, f"At step {step}, the validation metric is {value:.6g}.", data=data)


def _emit_alarm(alarm: Alarm | None, roster: Roster, step: int, caveat: str = "") -> None:
    if alarm is not None:
        roster.emit(
            alarm.kind, step, alarm.message + caveat, data={"value": alarm.value, "expected": alarm.expected}
        )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _positive(value: float) -> float | None:
    return value if 0 < value < math.inf else None
