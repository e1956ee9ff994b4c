"""The standing as Prometheus metrics. They are made at a scrape, so that a step costs next to nothing."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gradward._evidence.live.receiver import RankInfo
from gradward._evidence.live.standing import Standing

_FIGURES = {
    "step": ("step", "The number of the latest step."),
    "time": ("last_step_timestamp_seconds", "When the latest step ended, or else when the guard started."),
    "norm": ("gradient_norm", "The length of the mean of the rows that counted."),
    "spread": ("gradient_spread", "The RMS distance of those rows from their mean."),
    "mean": ("gradient_mean", "The mean of the values of a recent update."),
    "variance": ("gradient_variance", "The variance of the values of a recent update."),
    "loss": ("loss", "The latest training loss given to observe()."),
    "lr": ("learning_rate", "The latest learning rate."),
    "metric": ("metric", "The latest validation metric given to observe()."),
}
# increase() cannot see a counter's first event unless the counter was there before it, at zero.
_FROM_ZERO = (
    *("named", "pardoned", "late", "lost", "rolled_back", "no_snapshot", "log_failed", "receiver_failed"),
    *("loss_spike", "loss_plateau", "metric_drop", "metric_plateau", "diverged", "bypassed", "refused"),
    *("repaired", "replicas_differ", "too_many_suspects", "tolerance_spent", "long_suspect", "lie"),
    *("no_quorum", "honeypot", "turned_away", "attestation_failed", "step_rejected", "checkpoint_failed"),
    *(
        "group_named",
        "replay_failed",
        "split_vote",
        "job_failed",
        "outlier",
        "left_out",
        "not_finite",
        "idle",
    ),
    *(
        "log_truncated",
        "backward_collective",
        "uncovered",
        "no_optimizer",
        "few_groups",
        "shared_certificate",
    ),
)


def families(standing: Standing, place: RankInfo, dropped: Mapping[str, int]) -> Iterator[Metric]:
    yield from _of_the_guard(standing, place)
    yield from _of_the_workers(standing)
    for key, (name, meaning) in _FIGURES.items():
        if key in standing.figures:
            yield GaugeMetricFamily(f"gradward_{name}", meaning, standing.figures[key])
    events = dict.fromkeys(_FROM_ZERO, 0) | standing.events
    yield CounterMetricFamily("gradward_steps", "Steps since the guard started.", events.pop("step", 0))
    yield _by(CounterMetricFamily, "events", "Events other than steps.", "kind", events)
    yield _by(CounterMetricFamily, "dropped_events", "Events that a receiver missed.", "receiver", dropped)


def _of_the_guard(standing: Standing, place: RankInfo) -> Iterator[Metric]:
    if not (summary := standing.summary):
        return
    facts = {key: summary.get(key) for key in ("mode", "rule", "action", "topology")}
    facts |= {"run": place.run, "attempt": place.attempt, "version": standing.start.get("gradward")}
    info = GaugeMetricFamily("gradward_info", "What is running, and in which mode.", labels=list(facts))
    info.add_metric([_label(fact or "") for fact in facts.values()], 1)
    yield info
    for name, meaning, value in (
        ("workers", "Workers in the job.", summary.get("n")),
        ("named_workers", "Workers that stand named.", len(standing.named)),
        ("tolerance", "Bad workers that the rule withstands.", summary.get("tolerance")),
        ("tolerance_left", "That, less the named workers.", standing.tolerance_left),
        ("audit_log_failing", "1 while this rank cannot write its audit log.", int(standing.log_failing)),
    ):
        if value is not None:
            yield GaugeMetricFamily(f"gradward_{name}", meaning, value)


def _of_the_workers(standing: Standing) -> Iterator[Metric]:
    workers = standing.workers
    named = dict.fromkeys(standing.named, 1)
    left_out = {worker: standing.left_out[worker] for worker in workers}
    distances = {w: d / 100 for w, d in zip(workers, standing.distances, strict=False) if d is not None}
    yield _by(GaugeMetricFamily, "worker_named", "1 for each worker that stands named.", "worker", named)
    yield _by(CounterMetricFamily, "worker_left_out", "Steps that left its gradient out.", "worker", left_out)
    meaning = "Its distance from the others at the latest step, over the typical worker's."
    yield _by(GaugeMetricFamily, "worker_distance_ratio", meaning, "worker", distances)


def _by(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[Any, float],
) -> Metric:
    family = kind(f"gradward_{name}", meaning, labels=[label])
    for text, value in {_label(key): value for key, value in values.items()}.items():
        family.add_metric([text], value)
    return family


def _label(value: object) -> str:
    """The library escapes quotes and newlines, but a lone surrogate would fail the whole scrape."""
    return str(value).encode(errors="backslashreplace").decode()
