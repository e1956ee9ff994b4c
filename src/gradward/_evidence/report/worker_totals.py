"""Totals for each worker over the run: the steps that left its gradient out, and the privacy it spent."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gradward._base.events import Worker
from gradward._base.text import plural
from gradward._evidence.report.history import History
from gradward._evidence.report.segments import PrivacyClaim
from gradward._evidence.report.values import (
    FormerWorker,
    capitalized,
    fit_names,
    format_number,
    label,
    name_workers,
)

_WORTH_TELLING = 20  # Times the typical distance.


class LeftOut(NamedTuple):
    """How many steps left out a worker's gradient."""

    who: Worker | FormerWorker
    steps: int
    farthest: float  # Its largest distance from the others, over the typical one.


def left_out(history: History) -> list[LeftOut]:
    """The workers that sent a gradient which had no part in an update, those with the most first."""
    steps: Counter[Worker | FormerWorker] = Counter()
    farthest: dict[Worker | FormerWorker, float] = {}
    for segment in history.segments:
        workers = list(segment.attempt.positions)
        for position in segment.steps.left_out.nonzero()[0].tolist():
            who = history.who(segment, workers[position])
            steps[who] += int(segment.steps.left_out[position])
            farthest[who] = max(farthest.get(who, 0), float(segment.steps.farthest[position]) / 100)
    return [LeftOut(who, count, farthest[who]) for who, count in steps.most_common()]


def describe_left_out(workers: list[LeftOut], total: int) -> str:
    """Gross outliers come first, however few their steps."""
    if not workers:
        return ""
    ordered = sorted(workers, key=lambda each: each.farthest < _WORTH_TELLING)
    return f"Of {plural(total, 'step')}: {fit_names(map(_describe_one, ordered), 220)}."


def _describe_one(worker: LeftOut) -> str:
    far = f" (up to {format_number(worker.farthest)} times the typical distance)"
    return f"worker {label(worker.who)} in {worker.steps:,}{far * (worker.farthest >= _WORTH_TELLING)}"


class PrivacySpent(NamedTuple):
    """A worker's total privacy spending, by the figures that most of the logs hold."""

    who: Worker | FormerWorker
    step: int
    claim: PrivacyClaim
    reset: int | None = None  # The latest step at which its count started again.


def privacy_spent(history: History) -> list[PrivacySpent]:
    """Epsilon never falls, unless a worker lost its ledger. The counts before and after that add up."""
    latest: dict[Worker | FormerWorker, PrivacyClaim] = {}
    earlier: dict[Worker | FormerWorker, tuple[float, float, int | None]] = {}
    found = {}
    for segment, entry in history.entries("privacy"):
        for now in entry.privacy_claims if entry.agreed else ():
            who = history.who(segment, now.worker)
            last, latest[who] = latest.get(who, now), now
            epsilon, delta, reset = earlier.get(who, (0.0, 0.0, None))
            if now.epsilon < last.epsilon and now.delta <= last.delta:
                epsilon, delta, reset = earlier[who] = epsilon + last.epsilon, delta + last.delta, entry.step
            total = now._replace(epsilon=epsilon + now.epsilon, delta=delta + now.delta)
            found[who] = PrivacySpent(who, entry.step, total, reset)
    return list(found.values())


def privacy_warnings(workers: list[PrivacySpent]) -> Iterator[str]:
    if reset := [each for each in workers if each.reset is not None]:
        yield (
            f"The privacy count of {name_workers(each.who for each in reset)} started again at step "
            f"{reset[0].reset:,}. Restore the ledger. This page adds up the counts before and after."
        )
    if over := [each for each in workers if each.claim.epsilon > each.claim.budget]:
        _, epsilon, budget, _ = over[0].claim
        yield (
            f"{capitalized(name_workers(each.who for each in over))} may have spent more privacy than the "
            f"budget: epsilon up to {epsilon:.3g} of {budget:g}. Stop training on that data."
        )
