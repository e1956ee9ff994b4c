"""How far above its level a curve must go before that is more than noise."""

import math
from dataclasses import dataclass, replace

from gradward._core.detection.curves.lane import Lane

# The noise of single values, of medians of 5 and of medians of 5 medians, if the values are independent.
SHRINK = (1.0, 0.55, 0.3)


@dataclass(frozen=True)
class Temper:
    """What it takes to raise an alarm. Shares are of the curve's size, and triples are by lane."""

    pace: float  # how far the level moves towards each value
    shares: tuple[float, float, float]
    share_raised: float  # after the learning rate was raised
    youth: float  # after this many values, the shares are still doubled
    wildness: tuple[float, float, float]  # how much a wild curve adds to the shares
    noises: float
    doubt: float  # how wild a curve may be whose first few values are alike
    steady: bool  # whether a slow rise counts
    least_size: float = 0.0


LOSS = Temper(
    pace=0.1,
    shares=(0.14, 0.1, 0.1),
    share_raised=0.7,
    youth=30,
    wildness=(80, 25, 8),
    noises=6,
    doubt=2,
    steady=True,
)
SCORE = Temper(
    pace=0.4,
    shares=(0.1, 0.2, 0.3),
    share_raised=0.5,
    youth=8,
    wildness=(10, 5, 5),
    noises=6,
    doubt=0,
    steady=False,
)
# An accuracy near chance halves and doubles by luck, so a fraction is never measured against less than this.
FRACTION = replace(SCORE, least_size=0.4)
# A validation loss is jumpier than a score, and overfitting raises it without bound.
ERROR = replace(SCORE, shares=(0.2, 0.5, 0.8), share_raised=0.7, doubt=0.3)


def least_share(depth: int, lane: Lane, wild: float, temper: Temper) -> float:
    """The smallest change that matters. Heavy tails have rare values far beyond any seen so far."""
    youth = 1 + temper.youth / (lane.count * 5.0**depth)
    return temper.shares[depth] * youth * (1 + temper.wildness[depth] * wild * wild)


def added_noise(depth: int, lane: Lane, quick: Lane, temper: Temper) -> float:
    """What noise that is added to the level may reach."""
    own = (1 + 4 / lane.count) * lane.noise
    return temper.noises * max(own, SHRINK[depth] * (1 + 8 / quick.count) * quick.noise)


def scaled_noise(depth: int, lane: Lane, quick: Lane, temper: Temper) -> float:
    """What noise that multiplies a positive level may reach, if it is log-normal."""
    wild = min(max(quick.wild, 0.0), 0.7)
    sigma = wild / (0.564 * (1 - wild**2)) * (1 + 6 / quick.count) + temper.doubt / quick.count
    return max(lane.level, 0.0) * math.expm1(4.5 * SHRINK[depth] * sigma)
