"""How the rows of one step stand to each other."""

import math
from dataclasses import dataclass

import numpy as np

from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.rules.distance import majority_distance
from gradward._core.arrays import Flags, Floats, Indices, lower_median

# Squared, and relative to the rows' length: closer than this is rounding, not disagreement.
_RESOLUTION = 1e-6
# Squared, and relative both to the typical distance and to the rows' length.
_COPY = 0.01
# Copies share a vote once they have been copies for this many steps in a row.
COPY_STEPS = 3
_TINY = 1e-290
_MOST_RATIO = 1e200
NO_LENGTH = -2000.0  # Below the logarithm of any squared length.


@dataclass(frozen=True)
class StepGeometry:
    """Lengths and distances are squared, in a unit of `2 ** unit`. Ratios are to the median worker."""

    unit: int
    distances: Floats
    cosines: Floats
    resolution: float
    log_lengths: Floats  # The logarithms of the squared lengths, without any unit.
    idle: bool  # Most rows are zero, so they say nothing of how far apart honest rows are.
    zero: Flags  # The rows that are exactly zero while most are not, as from a rank that pads its epoch.
    copied: Flags  # Whether some other row is nearly the same.
    leader: Indices  # The first row of those that each shares a vote with.
    voters: Indices  # The rows that stand for a vote: statistics are taken over these.
    distance_ratio: Floats  # The ratio of the distance needed to take in a majority.
    length_ratio: Floats  # The ratio of the length.
    relative_distance: Floats  # That same distance, but over the typical length.
    # By how much a minority may have shrunk the typical distance, by crowding around one honest row,
    shrinkage: float
    closeness: float  # and the typical length over that distance.

    @property
    def votes(self) -> Floats:
        votes: Floats = 1 / np.bincount(self.leader)[self.leader]
        return votes

    @property
    def log_length(self) -> float:
        return max(self.typical(self.log_lengths), NO_LENGTH)

    @property
    def own_distance_ratio(self) -> Floats:
        """As much of the farness as no minority can have caused by shrinking the typical distance."""
        own: Floats = np.minimum(
            self.distance_ratio, np.maximum(self.distance_ratio / self.shrinkage, self.length_ratio).clip(1)
        )
        return own

    def sure_log_length(self, most_bad: int) -> float:
        """`log_length`, but no more than an honest row's, even if the rows that are missing were honest."""
        ranked = np.sort(self.log_lengths)
        return max(min(self.log_length, float(ranked[max(len(ranked) - most_bad - 1, 0)])), NO_LENGTH)

    def typical(self, values: Floats) -> float:
        return lower_median(values[self.voters])

    def from_mix(self, shares: Floats) -> Floats:
        """Each row's squared distance to a weighted mean of the rows."""
        means = self.distances @ shares
        return np.maximum(means - means @ shares / 2, 0)


def measure_geometry(rows: Rows, copy_streaks: Floats, last_lengths: Floats) -> StepGeometry:
    """`last_lengths` are as `log_lengths`, for each worker's last row that was not zero."""
    squares = rows.distances()
    if rows.n > 2 * np.count_nonzero(squares.value, axis=1).min():  # A majority is exactly the same.
        unit = rows.norms().typical_unit()
    else:
        unit = squares.typical_unit()
    distances, norms = squares.squared(unit), rows.norms().squared(unit)
    everyone = np.arange(rows.n)

    same = distances <= _COPY * np.minimum(
        lower_median(majority_distance(distances)), np.minimum.outer(norms, norms)
    )
    # A majority that agrees is the truth, and must not be reduced to one vote.
    zero = rows.norms().value == 0
    copied = (same.sum(1) > 1) & (2 * same.sum(1) <= rows.n) & ~zero
    lasting = copied & (copy_streaks >= COPY_STEPS - 1)
    leader = np.where(lasting, (same & lasting).argmax(1), everyone)
    voters = np.unique(leader)
    if len(voters) < 3:
        voters = everyone

    typical_norm = lower_median(norms[voters])
    resolution = max(_RESOLUTION * typical_norm, _TINY)
    if idle := not typical_norm:
        resolution = math.exp(np.clip(lower_median(last_lengths) - unit * math.log(4), -660, 550))
    reaches = np.maximum(majority_distance(distances[:, voters]), resolution)
    # A zero row is closer to the others than a real one would be, and must not make them look far or long.
    zero &= not idle
    usual_reaches = reaches
    if zero.any():
        last = np.exp(np.clip(last_lengths - unit * math.log(4), -660, 550))
        typical_norm = lower_median(np.where(zero, np.maximum(last, typical_norm), norms)[voters])
        usual_reaches = np.where(zero, np.maximum(reaches, np.minimum(last, reaches[~zero].max())), reaches)
    lengths = np.sqrt(norms)
    with np.errstate(over="ignore"):
        typical_reach = np.float64(lower_median(usual_reaches[voters]))
        distance_ratio = np.minimum(reaches / typical_reach, _MOST_RATIO)
        shrinkage = float(np.clip(_honest_distance(distances, voters) / typical_reach, 1, _MOST_RATIO))
        closeness = float(min(typical_norm / typical_reach, _MOST_RATIO))
        relative_distance = reaches / max(typical_norm, _TINY)
        length_ratio = np.minimum(norms / typical_norm, _MOST_RATIO) if typical_norm else np.ones(rows.n)
        cosines = (norms + norms[:, None] - distances) / np.maximum(2 * lengths * lengths[:, None], _TINY)
    # Between rows of wildly different length, the cosine is lost in the rounding of their distance.
    comparable = np.minimum.outer(lengths, lengths) > 1e-9 * np.maximum.outer(lengths, lengths)
    cosines = np.clip(cosines, -1, 1) * comparable
    np.fill_diagonal(cosines, 0)
    log_lengths = rows.norms().log2() * math.log(4)
    return StepGeometry(
        unit,
        distances,
        cosines,
        resolution,
        log_lengths,
        idle,
        zero,
        copied,
        leader,
        voters,
        distance_ratio,
        length_ratio,
        relative_distance,
        shrinkage,
        closeness,
    )


def beyond_minority(values: Floats) -> Floats:
    """For each line, the least value that more than the largest minority of its columns do not exceed."""
    most_bad = (values.shape[1] - 1) // 2
    return np.partition(values, most_bad)[:, most_bad]


def _honest_distance(distances: Floats, voters: Indices) -> float:
    """At least the distance between some two honest rows, whatever a minority sends."""
    among = distances[voters[:, None], voters]
    most_bad = (len(voters) - 1) // 2
    return float(beyond_minority(np.partition(among, most_bad + 1)[None, :, most_bad + 1])[0])
