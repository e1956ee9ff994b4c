"""What each private worker has spent, by the latest word that most of the logs hold."""

from typing import NamedTuple

from gradward._report.history import History
from gradward._report.stretch import Spending
from gradward._report.values import Former


class Spent(NamedTuple):
    who: int | str | Former
    step: int
    spending: Spending


def spent(history: History) -> list[Spent]:
    found = {
        history.who(stretch, each.worker): (entry.step, each)
        for stretch, entry in history.entries("privacy")
        if entry.agreed
        for each in entry.spendings
    }
    return [Spent(who, *latest) for who, latest in found.items()]
