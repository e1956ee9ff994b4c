"""The current state of a job, as the events so far describe it, for the metrics and for TensorBoard."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from gradward._base.events import Event, Worker
from gradward._evidence.live.receiver import QueuedEvent

# Each figure's name, in Prometheus and in TensorBoard, and its meaning.
FIGURES = {
    "step": ("step", "The number of the latest step."),
    "time": ("last_step_timestamp_seconds", "When the latest step ended, or else when the guard started."),
    "norm": ("gradient_norm", "The norm of the mean of the gradients that were used."),
    "spread": ("gradient_spread", "The RMS distance of those gradients from their mean."),
    "mean": ("gradient_mean", "The mean of the values of a recent update."),
    "variance": ("gradient_variance", "The variance of the values of a recent update."),
    "loss": ("loss", "The latest training loss given to observe()."),
    "lr": ("learning_rate", "The latest learning rate."),
    "metric": ("metric", "The latest validation metric given to observe()."),
}
# The numbers of a step. Some come only now and then, so the latest of each is kept.
STEP_FIGURES = ("norm", "spread", "mean", "variance", "loss", "lr")


class JobState:
    """The workers, the named workers, the latest step's figures and the counts of events in a job."""

    def __init__(self) -> None:
        self.start: Mapping[str, Any] = {}
        self.workers: dict[Worker, None] = {}  # In the order of a step's figures.
        self.named: set[Worker] = set()
        self.figures: dict[str, float] = {}
        self.distances: Sequence[int | None] = ()
        self.left_out: Counter[Worker] = Counter()
        self.events: Counter[str] = Counter()
        self.log_failing = False

    @property
    def summary(self) -> Mapping[str, Any]:
        return self.start.get("summary") or {}

    @property
    def tolerance_left(self) -> int | None:
        tolerance: int | None = self.summary.get("tolerance")
        return None if tolerance is None else max(tolerance - len(self.named), 0)

    def update(self, queued: QueuedEvent) -> None:
        event = queued.event
        self.events[event.kind] += not is_later_pass(event)
        match event.kind:
            case "step":
                self.figures.update(step_figures(event.data), step=event.step, time=queued.time)
                self.distances = event.data.get("distance") or ()
                if event.workers:
                    self.left_out.update(left_out(event))
            case "start":
                self.start, self.workers = event.data, dict.fromkeys(event.data.get("workers") or ())
                self.named = set(self.summary.get("named", ()))
                if self.summary.get("mode") != "off":  # So that a job that never steps shows as stalled.
                    self.figures["time"] = queued.time
            case "joined":
                self.workers = self.workers | dict.fromkeys(event.workers)
            case "resumed":
                self.named, self.distances = set(event.workers), ()
            case "named":
                self.named.update(event.workers)
            case "pardoned":
                self.named.difference_update(event.workers)
            case "metric":
                self.figures["metric"] = event.data["value"]
            case "log_failed" | "log_recovered":
                self.log_failing = event.kind == "log_failed"


def is_later_pass(event: Event) -> bool:
    """A step of several backward passes has a further record for each that changes who had a part."""
    return event.kind == "step" and "pass" in event.data


def left_out(step: Event) -> set[Worker]:
    """Who sent a gradient that had no part in the update. Nobody, if the step made none."""
    return set() if step.data.get("skipped") else set(step.workers).difference(step.data.get("absent") or ())


def step_figures(data: Mapping[str, Any]) -> dict[str, float]:
    return {name: data[name] for name in STEP_FIGURES if data.get(name) is not None}


def step_scalars(data: Mapping[str, Any]) -> dict[str, float]:
    """A step's numbers, under their names in TensorBoard and in `guard.metrics()`."""
    scalars = {FIGURES[key][0]: value for key, value in step_figures(data).items()}
    if distances := [each for each in data.get("distance") or () if each is not None]:
        scalars["largest_distance_ratio"] = max(distances) / 100
    return scalars
