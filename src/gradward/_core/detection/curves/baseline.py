"""A curve's running level and noise, and how far above that level a value must be to raise an alarm.

Here, as in the whole package, higher is worse.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Self

from gradward._base.errors import ArtefactError

# Values are cut to this size, so that their squares stay finite.
LARGEST = 1e100
# The noise of single values, of medians of 5 and of medians of 5 medians, if the values are independent.
SHRINK = (1.0, 0.55, 0.3)
# The learning rate counts as raised once it is this many times the one that a level was learnt at.
RAISED = 1.1
# The key of each field in a saved state, where that is not the field's name.
_STORED_KEYS = {
    "volatility": "wild",
    "had_alarm": "hurt",
    "best_ever": "record",
    "climb_peak": "summit",
    "since_climb_peak": "since_summit",
    "blown_up_steps": "soaring",
    "chance_level": "guess",
    "warning_level": "bar",
}


@dataclass
class FlatState:
    """A dataclass that is saved as plain numbers under fixed keys.

    Its fields are floats, flags, counts that are never negative, and others of its kind.
    """

    def state(self) -> dict[str, float]:
        return {
            key: float(getattr(owner, name)) if kind is float else int(getattr(owner, name))
            for key, owner, name, kind in self.leaves()
        }

    @classmethod
    def restored(cls, state: Mapping[str, float]) -> Self:
        fresh = cls()
        if not isinstance(state, Mapping) or set(state) != set(fresh.state()):
            raise ArtefactError(f"This is not the saved state of a {cls.__name__}: its keys differ.")
        for key, owner, name, kind in fresh.leaves():
            if not _fits(state[key], kind):
                raise ArtefactError(f"The saved state of a {cls.__name__} is damaged at {key!r}.")
            setattr(owner, name, kind(state[key]))
        return fresh

    def leaves(self, prefix: str = "") -> Iterator[tuple[str, "FlatState", str, type]]:
        for field in fields(self):
            key, value = prefix + _STORED_KEYS.get(field.name, field.name), getattr(self, field.name)
            if isinstance(value, FlatState):
                yield from value.leaves(f"{key}_")
            else:
                yield key, self, field.name, type(field.default)


def _fits(value: object, kind: type) -> bool:
    if not isinstance(value, int | float) or not abs(value) <= LARGEST**2.5:
        return False
    return kind is float or (value == math.floor(value) and 0 <= value <= (1 if kind is bool else 2**63))


@dataclass
class Baseline(FlatState):
    """A curve's running level and noise at one time scale.

    `noise` and `tail` count setbacks only, because fast learning would otherwise pass for noise.
    `noise` is about one standard deviation. `tail` is the largest excess over the level, slowly forgotten.
    `volatility` is the mean of |a - b| / (|a| + |b|) over neighbours: near 0 for a calm curve, and 0.5 or
    more for one whose values differ by orders of magnitude.
    """

    count: int = 0
    last: float = 0.0
    level: float = 0.0
    noise: float = 0.0
    tail: float = 0.0
    volatility: float = 0.0
    lr: float = 0.0

    def learn(self, value: float, lr: float, pace: float) -> None:
        self.count += 1
        if self.count == 1:
            self.level, self.lr = value, lr
        else:
            rate, total = max(1 / self.count, 0.02), abs(value) + abs(self.last)
            self.noise += rate * (2 * max(value - self.last, 0.0) - self.noise)
            self.volatility += rate * ((abs(value - self.last) / total if total else 1.0) - self.volatility)
            self.tail = max(0.997 * self.tail, value - self.level)
            rate = max(2 / (self.count + 1), pace)
            self.level += rate * (value - self.level)
            self.lr += rate * (lr - self.lr)
        self.last = value


@dataclass
class MedianOfFive(FlatState):
    """Turns every five values into their median, which two outliers cannot move."""

    held: int = 0
    a: float = 0.0
    b: float = 0.0
    c: float = 0.0
    d: float = 0.0

    def add(self, value: float) -> float | None:
        if self.held >= 4:
            self.held = 0
            return sorted((self.a, self.b, self.c, self.d, value))[2]
        self.held += 1
        self.a, self.b, self.c, self.d = self.b, self.c, self.d, value
        return None


@dataclass(frozen=True)
class Sensitivity:
    """The thresholds for an alarm on one kind of curve.

    Shares are of the curve's size. Triples are by time scale: values, medians of 5, and medians of those.
    """

    pace: float  # how far the level moves towards each value
    shares: tuple[float, float, float]
    share_raised: float  # after the learning rate was raised
    warmup: float  # after this many values, the shares are still doubled
    volatility_gains: tuple[float, float, float]  # how much a volatile curve adds to the shares
    deviations: float
    prior_volatility: float  # how volatile a curve may be whose first few values are alike
    steady: bool  # whether a slow rise counts
    least_size: float = 0.0


LOSS = Sensitivity(
    pace=0.1,
    shares=(0.14, 0.1, 0.1),
    share_raised=0.7,
    warmup=30,
    volatility_gains=(80, 25, 8),
    deviations=6,
    prior_volatility=2,
    steady=True,
)
SCORE = Sensitivity(
    pace=0.4,
    shares=(0.1, 0.2, 0.3),
    share_raised=0.5,
    warmup=8,
    volatility_gains=(10, 5, 5),
    deviations=6,
    prior_volatility=0,
    steady=False,
)
# An accuracy near chance halves and doubles by luck, so a fraction is never measured against less than this.
FRACTION = replace(SCORE, least_size=0.4)
# A validation loss is jumpier than a score, and overfitting raises it without bound.
ERROR = replace(SCORE, shares=(0.2, 0.5, 0.8), share_raised=0.7, prior_volatility=0.3)


def least_share(depth: int, baseline: Baseline, volatility: float, sensitivity: Sensitivity) -> float:
    """The smallest change that matters. Heavy tails have rare values far beyond any seen so far."""
    warmup = 1 + sensitivity.warmup / (baseline.count * 5.0**depth)
    return (
        sensitivity.shares[depth]
        * warmup
        * (1 + sensitivity.volatility_gains[depth] * volatility * volatility)
    )


def added_noise(depth: int, baseline: Baseline, quick: Baseline, sensitivity: Sensitivity) -> float:
    """What noise that is added to the level may reach."""
    own = (1 + 4 / baseline.count) * baseline.noise
    return sensitivity.deviations * max(own, SHRINK[depth] * (1 + 8 / quick.count) * quick.noise)


def scaled_noise(depth: int, baseline: Baseline, quick: Baseline, sensitivity: Sensitivity) -> float:
    """What noise that multiplies a positive level may reach, if it is log-normal."""
    volatility = min(max(quick.volatility, 0.0), 0.7)
    sigma = (
        volatility / (0.564 * (1 - volatility**2)) * (1 + 6 / quick.count)
        + sensitivity.prior_volatility / quick.count
    )
    return max(baseline.level, 0.0) * math.expm1(4.5 * SHRINK[depth] * sigma)
