"""Whose gradients were left out of how many steps."""

from collections import Counter
from typing import NamedTuple

from gradward._base.events import Worker
from gradward._base.text import plural
from gradward._evidence.report.history import History
from gradward._evidence.report.values import Former, figure, label, listed

_WORTH_TELLING = 20  # Times the typical distance.


class LeftOut(NamedTuple):
    who: Worker | Former
    steps: int
    farthest: float  # Its largest distance from the others, over the typical one.


def left_out(history: History) -> list[LeftOut]:
    """The workers that sent a gradient which had no part in an update, those with the most first."""
    steps: Counter[Worker | Former] = Counter()
    farthest: dict[Worker | Former, float] = {}
    for stretch in history.stretches:
        workers = list(stretch.attempt.rows)
        for row in stretch.steps.left_out.nonzero()[0].tolist():
            who = history.who(stretch, workers[row])
            steps[who] += int(stretch.steps.left_out[row])
            farthest[who] = max(farthest.get(who, 0), float(stretch.steps.farthest[row]) / 100)
    return [LeftOut(who, count, farthest[who]) for who, count in steps.most_common()]


def in_words(workers: list[LeftOut], total: int) -> str:
    """Gross outliers come first, however few their steps."""
    if not workers:
        return ""
    ordered = sorted(workers, key=lambda each: each.farthest < _WORTH_TELLING)
    return f"Of {plural(total, 'step')}: {listed(map(_one, ordered), 220)}."


def _one(worker: LeftOut) -> str:
    far = f" (up to {figure(worker.farthest)} times the typical distance)"
    return f"worker {label(worker.who)} in {worker.steps:,}{far * (worker.farthest >= _WORTH_TELLING)}"
