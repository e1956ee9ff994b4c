"""What each private worker has spent, by the figures that most of the logs hold."""

from collections.abc import Iterator
from typing import NamedTuple

from gradward._base.events import Worker
from gradward._evidence.report.history import History
from gradward._evidence.report.stretch import Spending
from gradward._evidence.report.values import Former, sentence, spell


class Spent(NamedTuple):
    who: Worker | Former
    step: int
    spending: Spending
    reset: int | None = None  # The latest step at which its count started again.


def spent(history: History) -> list[Spent]:
    """Epsilon never falls, unless a worker lost its ledger. The counts before and after that add up."""
    latest: dict[Worker | Former, Spending] = {}
    earlier: dict[Worker | Former, tuple[float, float, int | None]] = {}
    found = {}
    for stretch, entry in history.entries("privacy"):
        for now in entry.spendings if entry.agreed else ():
            who = history.who(stretch, now.worker)
            last, latest[who] = latest.get(who, now), now
            epsilon, delta, reset = earlier.get(who, (0.0, 0.0, None))
            if now.epsilon < last.epsilon and now.delta <= last.delta:
                epsilon, delta, reset = earlier[who] = epsilon + last.epsilon, delta + last.delta, entry.step
            total = now._replace(epsilon=epsilon + now.epsilon, delta=delta + now.delta)
            found[who] = Spent(who, entry.step, total, reset)
    return list(found.values())


def warnings(workers: list[Spent]) -> Iterator[str]:
    if reset := [each for each in workers if each.reset is not None]:
        yield (
            f"The privacy count of {spell(each.who for each in reset)} started again at step "
            f"{reset[0].reset:,}. Restore the ledger. This page adds up the counts before and after."
        )
    if over := [each for each in workers if each.spending.epsilon > each.spending.budget]:
        _, epsilon, budget, _ = over[0].spending
        yield (
            f"{sentence(spell(each.who for each in over))} may have spent more privacy than the budget: "
            f"epsilon up to {epsilon:.3g} of {budget:g}. Stop training on that data."
        )
