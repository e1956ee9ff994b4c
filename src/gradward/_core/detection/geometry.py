"""Where one step's gradients lie: around which centre, how far from it, and which are copies.

No worker is compared with every other. Each is compared with a *panel* of a few, drawn anew and in secret at
every step, and the panel's members serve only as candidates for the centre of a majority of all workers. So
one honest member is enough, and the work grows in line with the number of workers.
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices, lower_median

_PANEL = 16
RESOLUTION = 1e-3  # Relative to the gradients' length: closer than this is rounding, not disagreement.
_LONGEST_LOG = 12.0  # Longer or shorter gradients than this, over the typical, are placed as if no more so.
_NEAR = 2.5  # Gradients within this many typical distances of a majority make up the centre.
_LEAST_OF_CHANGE = 0.7  # The yardstick is at least this share of the typical worker's own change.
# Copies are this close, relative both to the typical distance and to their length. They share a vote once
# they have been copies for this many steps.
_COPY, _COPY_STEPS = 0.1, 3


@dataclass(frozen=True)
class Changes:
    """The part of each worker's direction that is at right angles to its own running average, as a unit.

    Workers with unlike data pull against each other along their averages, but not across them. It is kept as
    its two terms, which saves making it.
    """

    units: Floats
    averages: Floats
    of_units: Floats  # The factors of both.
    of_averages: Floats

    @classmethod
    def of(cls, units: Floats, averages: Floats) -> "Changes":
        products = dots(units, averages)
        along = products / np.maximum(dots(averages, averages), 1e-24)
        factors = 1 / np.sqrt(np.maximum(1 - along * products, RESOLUTION**2))
        return cls(units, averages, factors, -factors * along)

    def cosines(self, members: Floats | Flags) -> Floats:
        """For each worker, the sum of the cosines between its change and these members'."""
        total = (members * self.of_units) @ self.units + (members * self.of_averages) @ self.averages
        sums: Floats = self.of_units * (self.units @ total) + self.of_averages * (self.averages @ total)
        return sums


@dataclass(frozen=True, kw_only=True)
class StepGeometry:
    """One step's gradients around their centre, in units of the typical length."""

    random: np.random.Generator  # The same on every rank, and unknown to whoever lacks the sketches' keys.
    panel: Indices
    units: Floats
    lengths: Floats
    changes: Changes
    centre: Floats  # The mean of the gradients that are near a majority.
    cosines: Floats  # To it,
    distances: Floats  # and from it.
    typical: float  # Their median,
    yardstick: float  # and that or more, which a minority cannot shrink by crowding around one gradient.
    farness: Floats  # Each distance in yardsticks, as far as no minority can have caused it.
    together: Floats  # For each, the second largest product of its deviation with another's, in yardsticks.
    copied: Flags
    leader: Indices  # For each worker, the first of those whose gradients it keeps copying, or itself.

    @property
    def change_lengths(self) -> Floats:
        lengths: Floats = self.lengths / self.changes.of_units
        return lengths

    @property
    def votes(self) -> Floats:
        """Each worker's weight, where lasting copies of one gradient share a weight of 1."""
        votes: Floats = 1 / np.bincount(self.leader)[self.leader]
        return votes

    @property
    def identical(self) -> bool:
        return bool((self.lengths == 1).all() and (self.units == self.units[0]).all())

    @property
    def distance_ratios(self) -> Floats:
        """Each gradient's squared distance from a typical one, over that between two typical ones."""
        ratios: Floats = ((self.distances / self.typical) ** 2 + 1) / 2
        return ratios


def measure_geometry(changes: Changes, ratios: Floats, copy_streaks: Floats) -> StepGeometry:
    """`ratios` are the logarithms of the lengths over the typical. No gradient may be zero."""
    units, lengths = changes.units, np.exp(np.clip(ratios, -_LONGEST_LOG, _LONGEST_LOG))
    n = len(units)
    seed = hashlib.sha256(np.packbits(units[:: -(-n // _PANEL)] > 0).tobytes()).digest()  # Signs are exact.
    random = np.random.default_rng(int.from_bytes(seed))
    panel = np.arange(n) if n <= _PANEL else np.sort(random.choice(n, _PANEL, replace=False))
    products = (units[panel] @ units.T) * lengths * lengths[panel, None]
    apart = np.maximum(lengths**2 + lengths[panel, None] ** 2 - 2 * products, 0)

    members = closest_majority(apart)
    for _ in range(2):
        centre = (members * lengths / members.sum()) @ units
        along, square = lengths * (units @ centre), float(centre @ centre)
        distances = np.sqrt(np.maximum(lengths**2 - 2 * along + square, 0))
        members = distances <= _NEAR * max(-lower_median(-distances), RESOLUTION)
    typical = max(lower_median(distances), RESOLUTION)
    yardstick = max(typical, _LEAST_OF_CHANGE * lower_median(lengths / changes.of_units))

    # A crowd can draw the centre away from an honest gradient, but not every honest member of the panel.
    reaches = np.partition(apart, len(panel) // 2, axis=0)[len(panel) // 2]
    farness = np.minimum(distances, np.sqrt(np.maximum(reaches - yardstick**2, 0))) / yardstick

    leader = _leaders(units, lengths, panel, apart, typical)
    copied = np.bincount(leader, minlength=n)[leader] > 1
    leader = np.where(copied & (copy_streaks >= _COPY_STEPS - 1), leader, np.arange(n))
    products += square - along - along[panel, None]
    # Another's deviation counts as no longer than a worker's own, so that nobody can drag it along.
    products *= np.minimum(distances / np.maximum(distances[panel, None], RESOLUTION), 1)
    products *= leader != leader[panel, None]
    return StepGeometry(
        random=random,
        panel=panel,
        units=units,
        lengths=lengths,
        changes=changes,
        centre=centre,
        cosines=along / lengths / max(math.sqrt(square), RESOLUTION**2),
        distances=distances,
        typical=typical,
        yardstick=yardstick,
        farness=farness,
        together=two_largest(products)[1] * (farness / np.maximum(distances, RESOLUTION)) ** 2,
        copied=copied,
        leader=leader,
    )


def _leaders(units: Floats, lengths: Floats, panel: Indices, apart: Floats, typical: float) -> Indices:
    """For each gradient, the first that is nearly the same."""
    n, near = len(lengths), _COPY * np.minimum.outer(lengths[panel], lengths).clip(max=math.sqrt(2) * typical)
    same = apart <= near**2
    # A majority that agrees is the truth, and must not be reduced to one vote.
    same &= ((size := same.sum(1)) > 1)[:, None] & (2 * size <= n)[:, None]
    leader = np.where(same.any(0), panel[same.argmax(0)], np.arange(n))
    if n > _PANEL:  # Exact copies are found wherever they are.
        marks = units.max(1) * lengths
        _, first, group, sizes = np.unique(marks, return_index=True, return_inverse=True, return_counts=True)
        exact = ((sizes > 1) & (2 * sizes <= n))[group] & ~same.any(0) & (marks != 0)
        leader[exact] = first[group[exact]]
    return leader


def closest_majority(apart: Floats) -> Flags:
    """The majority of all workers that lies closest around one panel member. `apart` has a line for each."""
    rounded = apart.astype(np.float32)  # So that a processor's rounding does not choose between equals.
    half = apart.shape[1] // 2
    best = rounded[np.partition(rounded, half)[:, half].argmin()]
    members = np.zeros(len(best), dtype=bool)
    members[np.argsort(best, kind="stable")[: half + 1]] = True
    return members


def two_largest(table: Floats) -> tuple[Floats, Floats]:
    """Of each column: the largest value, and the next."""
    first = table.max(0)
    top = table == first
    return first, np.where(top.sum(0) > 1, first, np.where(top, -np.inf, table).max(0))


def dots(one: Floats, other: Floats) -> Floats:
    """The product of each line of one with the same line of the other."""
    products: Floats = np.matmul(one[:, None, :], other[:, :, None])[:, 0, 0]
    return products
