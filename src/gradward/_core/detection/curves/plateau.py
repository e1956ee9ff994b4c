"""Finds where a curve stays no better than guessing."""

import math
from dataclasses import dataclass, field

from gradward._core.detection.curves.record import Record

# A plateau is two stretches in a row, each of at least this many steps.
STRETCH = 90
USUAL_CLASSES = (2, 3, 4, 5, 10, 20, 100, 200, 1000)


@dataclass
class Stretch(Record):
    count: int = 0
    first: float = 0.0
    mean: float = 0.0
    squares: float = 0.0
    lr: float = 0.0

    def add(self, step: int, value: float, lr: float) -> None:
        self.count += 1
        if self.count == 1:
            self.first = step
        change = value - self.mean
        self.mean += change / self.count
        self.squares += change * (value - self.mean)
        self.lr += (lr - self.lr) / self.count

    @property
    def deviation(self) -> float:
        return math.sqrt(max(self.squares, 0.0) / max(self.count - 1, 1))

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        return self.deviation / math.sqrt(max(self.count, 1))


@dataclass
class Plateau(Record):
    """Cuts a curve into stretches, and compares the latest two."""

    told: bool = False
    older: Stretch = field(default_factory=Stretch)
    newer: Stretch = field(default_factory=Stretch)
    growing: Stretch = field(default_factory=Stretch)

    def add(self, step: int, value: float, lr: float, least: int) -> bool:
        """Whether this value completes a pair of stretches."""
        self.growing.add(step, value, lr)
        if self.growing.count < least or step - self.growing.first < STRETCH:
            return False
        self.older, self.newer, self.growing = self.newer, self.growing, Stretch()
        return self.older.count > 0

    def reset_baseline(self) -> None:
        self.told, self.older, self.newer, self.growing = False, Stretch(), Stretch(), Stretch()

    def stuck(self, target: float, tolerance: float) -> bool:
        """Whether both stretches are no better than `target`, with no trend between them."""
        older, newer = self.older, self.newer
        if any(s.mean < target - tolerance - min(2 * s.error, tolerance) for s in (older, newer)):
            return False
        gain, error = older.mean - newer.mean, math.hypot(older.error, newer.error)
        # A blow-up has an error as large as its mean, so a rise is judged by the noise before it.
        return -max(4 * older.error, tolerance / 2) <= gain <= max(2 * error, tolerance / 100)

    def clear_of(self, target: float, tolerance: float) -> bool:
        return all(s.mean + 2 * s.error < target - 3 * tolerance for s in (self.older, self.newer))

    def classes(self, suspect: bool) -> int | None:
        """The k for which both stretches sit at ln(k), the cross-entropy of a uniform guess.

        Any flat loss is near some ln(k), so the match must be close, unless the run is `suspect` already.
        A model that guesses scores every batch alike, which a model that has learnt something does not.
        """
        if not 0.6 < self.newer.mean < 7.5:
            return None
        usual = min(USUAL_CLASSES, key=lambda k: abs(math.log(k) - self.newer.mean))
        if self._sits_at(usual, *((0.01, 0.05, 0.1) if suspect else (0.001, 0.003, 0.03))):
            return usual
        nearest = round(math.exp(self.newer.mean))
        return nearest if nearest <= 100 and self._sits_at(nearest, 0.0001, 0.0005, 0.004) else None

    def _sits_at(self, classes: int, below: float, above: float, noise: float) -> bool:
        level = math.log(classes)
        return all(
            -below * level - s.error <= s.mean - level <= above * level + s.error
            and s.deviation <= noise * level
            for s in (self.older, self.newer)
        )
