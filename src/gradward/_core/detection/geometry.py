"""The distances, lengths and angles among the gradients of one step."""

import math
from dataclasses import dataclass

import numpy as np

from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.rules.distance import majority_distance
from gradward._core.arrays import Flags, Floats, Indices, lower_median

# Squared, and relative to the gradients' length: closer than this is rounding, not disagreement.
_RESOLUTION = 1e-6
# Squared, and relative both to the typical distance and to the gradients' length.
_COPY = 0.01
# Copies share a vote once they have been copies for this many steps in a row.
COPY_STEPS = 3
_TINY = 1e-290
_MOST_RATIO = 1e200
NO_LENGTH = -2000.0  # Below the logarithm of any squared length.


@dataclass(frozen=True)
class StepGeometry:
    """How far apart, how long and how aligned one step's gradients are.

    Lengths and distances are squared, in a unit of `2 ** unit`. Ratios are to the median worker.
    """

    unit: int
    distances: Floats
    cosines: Floats
    resolution: float
    log_lengths: Floats  # The logarithms of the squared lengths, without any unit.
    idle: bool  # Most gradients are zero, so they do not show how far apart honest ones are.
    zero: Flags  # Exactly zero while most are not, as from a rank that pads its epoch.
    copied: Flags  # Whether some other gradient is nearly the same.
    leader: Indices  # For each worker, the first of those whose gradients it copies, or itself.
    voters: Indices  # One worker for each set of copies: statistics are taken over these.
    distance_ratio: Floats  # Of the distance to the nearest majority.
    length_ratio: Floats
    relative_distance: Floats  # That same distance, but over the typical length.
    # By how much a minority may have shrunk the typical distance, by crowding around one honest gradient,
    shrinkage: float
    closeness: float  # and the typical length over that distance.

    @property
    def votes(self) -> Floats:
        """Each worker's weight, where lasting copies of one gradient share a weight of 1."""
        votes: Floats = 1 / np.bincount(self.leader)[self.leader]
        return votes

    @property
    def log_length(self) -> float:
        return max(self.typical(self.log_lengths), NO_LENGTH)

    @property
    def own_distance_ratio(self) -> Floats:
        """The part of the distance ratio that no minority can have caused by crowding together."""
        unshrunk = np.maximum(self.distance_ratio / self.shrinkage, self.length_ratio)
        own: Floats = np.minimum(self.distance_ratio, unshrunk.clip(1))
        return own

    def sure_log_length(self, most_bad: int) -> float:
        """`log_length`, but no more than an honest worker's, even if all missing workers were honest."""
        ranked = np.sort(self.log_lengths)
        return max(min(self.log_length, float(ranked[max(len(ranked) - most_bad - 1, 0)])), NO_LENGTH)

    def typical(self, values: Floats) -> float:
        """The median of a value for each worker, counting lasting copies once."""
        return lower_median(values[self.voters])

    def to_majority(self, distances: Floats) -> Floats:
        """Each worker's distance to its nearest majority, by any matrix of distances between workers."""
        return majority_distance(distances[:, self.voters])

    def from_mix(self, shares: Floats) -> Floats:
        """Each gradient's squared distance to a weighted mean of the gradients."""
        means = self.distances @ shares
        return np.maximum(means - means @ shares / 2, 0)


def measure_geometry(rows: Rows, copy_streaks: Floats, last_lengths: Floats) -> StepGeometry:
    """One step's geometry. `last_lengths` are as `log_lengths`, of each worker's last nonzero gradient."""
    squares = rows.distances()
    if rows.n > 2 * np.count_nonzero(squares.value, axis=1).min():  # A majority is exactly the same.
        unit = rows.norms().typical_unit()
    else:
        unit = squares.typical_unit()
    distances, norms = squares.squared(unit), rows.norms().squared(unit)
    everyone = np.arange(rows.n)

    typical_distance = lower_median(majority_distance(distances))
    same = distances <= _COPY * np.minimum(typical_distance, np.minimum.outer(norms, norms))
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
    # A zero gradient is closer to the others than a real one, and must not make them look far or long.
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
    # Between very different lengths, the cosine is lost in the rounding of the distance.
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
    """At least the distance between some two honest gradients, whatever a minority sends."""
    among = distances[voters[:, None], voters]
    most_bad = (len(voters) - 1) // 2
    return float(beyond_minority(np.partition(among, most_bad + 1)[None, :, most_bad + 1])[0])
