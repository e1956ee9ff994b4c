"""Signals from the gradients' directions: where they lean over time, whom they oppose, and whom they copy.

No worker is compared with every other. Each is compared with a *panel* of a few, drawn anew and in secret at
every step, and the panel's members serve only as candidates for the centre of a majority of all workers. So
one honest member is enough, and the work grows in line with the number of workers.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices, lower_median
from gradward._core.detection.records import FAST, SLOW, Record, Signal, Test, blend, filled
from gradward._core.detection.summaries import CELLS

_PANEL = 16
_DECAYS = np.array([FAST, SLOW])
_RESOLUTION = 1e-3  # Relative to the gradients' length: closer than this is rounding, not disagreement.
_LONGEST_LOG = 12.0  # Longer or shorter gradients than this, over the typical, are placed as if no more so.
# A deviation enters the averages at no more than this many typical lengths, so one step cannot fill them.
LONGEST = 1.5
# Copies are this close, relative both to the typical distance and to their length. They share a vote once
# they have been copies for this many steps.
_COPY, _COPY_STEPS = 0.1, 3
# Noise alone passes the limit for drift about once in e to this power steps.
_RARITY = 12.0
_LEAST_SPREAD = 0.12
_COLLUSION, _LONE_PARTNER = 3.5, 1.6  # Two workers line up by chance far more often than three.
_OPPOSED, _LEAST_COSINE = 3.0, 0.01  # In standard errors, and as a cosine.
# Where workers may differ, one is opposed only if the others agree this well, and the mean still goes this
# far their way. Near the optimum the gradients of unlike workers must cancel.
_AGREED, _UNCANCELLED, _OPPOSED_AFTER = 0.04, 0.15, 20
_LAG, _USUAL_LAG, _TIMES_BIAS = 5.0, 3.0, 1.5  # The first two in standard errors.
_PAST_CELLS = CELLS // 2
# Data are plainly unequal when the majority's lasting differences are this far beyond chance, and also this
# share of one step's differences, both squared.
_INEQUALITY, _LASTING_SHARE = 4.0, 0.25
_EQUAL = 2.0  # Up to this far beyond chance, the shards' own biases are nothing to allow for.
_STEPS_TO_LAST = 3


@dataclass
class DirectionHistory(Record):
    """Running averages of each worker's sketches. They hold only while the sketches' keys stay the same."""

    SHARED = ("trend",)

    trend: Floats  # Slow average of the gradients' centre: the way that training is going.
    steps: Floats
    own: Floats  # Fast average of its direction.
    fast: Floats  # Averages of its deviation from the others,
    slow: Floats
    noise: Floats  # and the squared length that each of the two would have by chance.
    # Its recent changes of direction, laid over each other with random signs. The product of two workers'
    # is the average cosine between their changes, which would otherwise take a number for each pair.
    past: Floats
    # Slow averages of its cosine to the majority: of its direction, and of its change of direction.
    agreement: Floats
    agreement_noise: Floats  # The variance that those would have by chance.
    uncancelled: Floats  # Slow average of how far the mean of all gradients went the majority's way.
    power: Floats  # Slow average of a squared cosine between deviations: one over the noise's dimension.
    copy_streak: Floats
    lead: Floats  # Slow average of its deviation along the trend,
    lead_noise: Floats  # and the variance that this would have by chance.

    @classmethod
    def blank(cls, n: int) -> Self:
        widths = (), (CELLS,), (CELLS,), (CELLS,), (2,), (_PAST_CELLS,), (2,), (2,), (), (), (), (), ()
        return cls(np.zeros(CELLS), *(np.zeros((n, *width)) for width in widths))

    def changes(self, units: Floats) -> tuple[Floats, Floats]:
        """Each direction less the worker's running average: cut to a length of 1, and the length it had."""
        changes = self.own / filled(self.steps, FAST)[:, None]
        np.subtract(units, changes, out=changes)
        lengths = np.maximum(_lengths(changes), _RESOLUTION)
        changes /= lengths[:, None]
        return changes, lengths

    def learn(self, found: "Directions") -> None:
        step, units = found.step, found.step.units
        # Scaled to the typical distance, so that long steps do not outweigh short ones.
        lengths = np.minimum(step.distances / step.yardstick, LONGEST)
        factors = lengths / np.maximum(step.distances, _RESOLUTION**2)
        deviations = units * (step.lengths * factors)[:, None]
        deviations -= np.multiply.outer(factors, step.centre)
        product = _dots(deviations, self.fast) / np.maximum(lengths * _lengths(self.fast), 1e-12)
        blend(self.power, product**2, SLOW)
        leads = deviations @ self.trend / max(float(np.linalg.norm(self.trend)), 1e-12)
        blend(self.lead, leads, SLOW)
        self.lead_noise[:] = SLOW**2 * self.lead_noise + ((1 - SLOW) * leads) ** 2
        blend(self.trend, step.centre, SLOW)
        self.fast *= FAST
        self.fast += (1 - FAST) * deviations
        self.slow *= SLOW
        self.slow += np.multiply(deviations, 1 - SLOW, out=deviations)
        self.noise[:] = _DECAYS**2 * self.noise + ((1 - _DECAYS) * lengths[:, None]) ** 2

        changes, agreed = step.changes, found.agreed.astype(float)
        others = np.maximum(agreed.sum() - agreed, 1)
        cosines = np.stack([(each @ (agreed @ each) - agreed) / others for each in (units, changes)], 1)
        blend(self.agreement, cosines, SLOW)
        self.agreement_noise[:] = SLOW**2 * self.agreement_noise + ((1 - SLOW) * cosines) ** 2
        along = units @ (agreed @ units) * np.minimum(step.lengths, 30)
        usual = np.mean(along[found.agreed])
        blend(self.uncancelled, np.clip(along.mean() / max(usual, 1e-12), -1, 1), SLOW)

        signs = step.random.choice([-1.0, 1.0], _PAST_CELLS) * math.sqrt((1 - SLOW) * CELLS / _PAST_CELLS)
        self.past *= math.sqrt(SLOW)
        self.past += (
            np.roll(
                (changes[:, :_PAST_CELLS] + units[:, :_PAST_CELLS]) / 2, step.random.integers(_PAST_CELLS), 1
            )
            * signs
        )
        blend(self.own, units, FAST)
        self.copy_streak[:] = np.where(step.copied, self.copy_streak + 1, self.copy_streak // 2)
        self.steps += 1


@dataclass(frozen=True)
class Step:
    """Where one step's gradients lie, in units of the typical length."""

    random: np.random.Generator  # The same on every rank, and unknown to whoever lacks the sketches' keys.
    panel: Indices
    units: Floats
    lengths: Floats
    changes: Floats  # Each direction less the worker's running average, cut to a length of 1.
    change_lengths: Floats
    centre: Floats  # The mean of the gradients that are near a majority.
    distances: Floats  # From it.
    typical: float  # Their median,
    yardstick: float  # and that or more, which a minority cannot shrink by crowding around one gradient.
    together: Floats  # For each, the second largest product of its deviation with another's, in yardsticks.
    copied: Flags
    leader: Indices  # For each worker, the first of those whose gradients it keeps copying, or itself.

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


def place(units: Floats, ratios: Floats, history: DirectionHistory) -> Step:
    """`ratios` are the logarithms of the lengths over the typical. No gradient may be zero."""
    n, lengths = len(units), np.exp(np.clip(ratios, -_LONGEST_LOG, _LONGEST_LOG))
    random = np.random.default_rng(list(hashlib.sha256(units[:, 0].astype(np.float32).tobytes()).digest()))
    panel = np.arange(n) if n <= _PANEL else np.sort(random.choice(n, _PANEL, replace=False))
    products = (units[panel] @ units.T) * lengths * lengths[panel, None]
    apart = np.maximum(lengths**2 + lengths[panel, None] ** 2 - 2 * products, 0)

    def distances_from(members: Flags) -> tuple[Floats, Floats]:
        centre = (members * lengths / members.sum()) @ units
        return centre, np.sqrt(np.maximum(lengths**2 - 2 * lengths * (units @ centre) + centre @ centre, 0))

    _, distances = distances_from(_closest_majority(apart))
    centre, distances = distances_from(distances <= 2.5 * max(_upper_median(distances), _RESOLUTION))
    changes, change_lengths = history.changes(units)
    change_lengths *= lengths
    typical = max(lower_median(distances), _RESOLUTION)
    yardstick = max(typical, 0.7 * lower_median(change_lengths))

    # A majority that agrees is the truth, and must not be reduced to one vote.
    near = _COPY * np.minimum(np.minimum.outer(lengths[panel], lengths), math.sqrt(2) * typical)
    same = apart <= near**2
    same &= ((size := same.sum(1)) > 1)[:, None] & (2 * size <= n)[:, None]
    leader = np.where(same.any(0), panel[same.argmax(0)], np.arange(n))
    if n > _PANEL:  # Exact copies are found wherever they are.
        _, first, group, sizes = np.unique(units[:, 0] * lengths, True, True, True)
        exact = ((sizes > 1) & (2 * sizes <= n))[group] & ~same.any(0) & (units[:, 0] != 0)
        leader[exact] = first[group[exact]]
    copied = np.bincount(leader, minlength=n)[leader] > 1
    leader = np.where(copied & (history.copy_streak >= _COPY_STEPS - 1), leader, np.arange(n))
    along = lengths * (units @ centre)
    products += centre @ centre - along - along[panel, None]
    # Another's deviation counts as no longer than a worker's own, so that nobody can drag it along.
    products *= np.minimum(distances / np.maximum(distances[panel, None], _RESOLUTION), 1) * (
        leader != leader[panel, None]
    )
    together = np.sort(products, axis=0)[-2] / yardstick**2
    found = centre, distances, typical, yardstick, together, copied, leader
    return Step(random, panel, units, lengths, changes, change_lengths, *found)


@dataclass(frozen=True)
class Directions:
    """What the averages of earlier steps show of the workers in this one."""

    step: Step
    history: DirectionHistory
    centres: Floats  # The mean of the steadiest majority's averaged deviations: fast, then slow.
    shares: Floats  # Each worker's squared distance from those, as a share of one step's typical deviation.
    drift: Floats  # The same in units of what noise alone gives it,
    limit: float  # and the limit for that.
    shared: Floats  # For each panel member and worker, the drift that both have in one direction.
    inequality: float  # How far that majority's own members are apart, over chance. About 1 on equal data.
    lasting: float  # The share of their squared distance in one step that is there at every step.
    unequal: float  # 1 or more if the data are plainly unequal.
    honest_gap: float  # The lasting share of some two honest workers' difference, or more.
    agreed: Flags  # The majority whose directions have agreed best.

    def witness(self, i: int) -> Floats:
        """The direction in which a worker has been leaning."""
        slow = self.drift[1, i] >= self.drift[0, i]
        lean: Floats = (self.history.slow if slow else self.history.fast)[i] - self.centres[int(slow)]
        return lean / max(float(np.linalg.norm(lean)), 1e-12)

    def partners(self, i: int) -> Flags:
        """The workers that send the same as this one, or drift the same way."""
        together: Flags = self.step.leader == self.step.leader[i]
        together[self.step.panel] |= self.shared[:, i] >= 1
        return together

    def signals(self, alike: Flags, unequal: bool) -> list[Signal]:
        history, drift = self.history, self.drift.max(0) / max(self.inequality, 1)
        errors = history.agreement / np.sqrt(np.maximum(history.agreement_noise, 1e-12))
        cosines = history.agreement / filled(history.steps, SLOW)[:, None]
        usual = [lower_median(each) for each in cosines.T]

        def opposed(column: int, share: float) -> Floats:
            least = max(share * usual[column], _LEAST_COSINE, 0 if column else self.lasting / 2)
            agreeing = lower_median(errors[:, column]) > _OPPOSED
            level: Floats = np.minimum(-errors[:, column] / _OPPOSED, -cosines[:, column] / least) * agreeing
            return level

        def angle(i: int) -> str:
            return (
                f"its gradients point against the others': their mean cosine to the majority is "
                f"{cosines[i, 0]:.2f}, where {usual[0]:.2f} is typical"
            )

        def change_angle(i: int) -> str:
            return (
                f"its gradients change against the others': the mean cosine between its changes and the "
                f"majority's is {cosines[i, 1]:.2f}, where {usual[1]:.2f} is typical"
            )

        def leaning(i: int) -> str:
            return (
                f"its gradients lean one way: averaged over recent steps they are {drift[i] ** 0.5:.3g} "
                "times as far from the majority's as chance would put them"
            )

        def collusion(i: int) -> str:
            return f"it drifts the same way as {np.count_nonzero(self.shared[:, i] >= 1)} other workers"

        def slowing(i: int) -> str:
            return (
                f"its gradients keep holding training back: along its direction they are {lags[i]:.3g} "
                "standard errors behind the others'"
            )

        behind = (lower_median(history.lead) - history.lead) * (history.steps >= _OPPOSED_AFTER)
        lags = behind / math.sqrt(max(self.inequality, 1) * lower_median(history.lead_noise) + 1e-12)
        lagging = (lags - _USUAL_LAG) / (_LAG + 0.25 * math.log(len(lags)) - _USUAL_LAG)
        # Near the optimum the biases of small fixed shards cancel, so some are behind by up to their size.
        bias = math.sqrt(max(self.inequality - _EQUAL, 0) * lower_median(history.noise[:, 1]))
        lagging *= behind > _TIMES_BIAS * bias
        uncancelled = history.uncancelled / filled(history.steps, SLOW) > _UNCANCELLED
        flipped = uncancelled & (history.steps >= _OPPOSED_AFTER) & (usual[0] > _AGREED) & (not unequal)
        plain = np.where(alike, opposed(0, 0.2), opposed(0, 0.5) * flipped)
        second, first = np.sort(self.shared, axis=0)[-2:]
        return [
            Signal("angle", plain, Test.ANGLE, angle),
            Signal("angle", opposed(1, 0.2), Test.CHANGE_ANGLE, change_angle),
            Signal("drift", (drift - 1) / (self.limit - 1), Test.DRIFT, leaning, differs=True),
            Signal("drift", np.maximum(first / _LONE_PARTNER, second), Test.DRIFT, collusion, differs=True),
            Signal("slowing", lagging, Test.DRIFT, slowing, differs=True),
        ]


def compare_directions(step: Step, history: DirectionHistory) -> Directions:
    n, panel, slow = len(step.units), step.panel, history.slow
    squares, products = _dots(slow, slow), slow[panel] @ slow.T
    apart = np.maximum(squares + squares[panel, None] - 2 * products, 0)
    steady = _closest_majority(apart)
    size, weights = int(steady.sum()), steady / steady.sum()
    centres = np.stack([weights @ history.fast, weights @ slow])
    along = np.stack([history.fast @ centres[0], slow @ centres[1]])
    centred = (
        np.stack([_dots(history.fast, history.fast), squares]) - 2 * along + _dots(centres, centres)[:, None]
    )
    # A member of the majority is measured from the rest of it, like everyone else.
    stretch = np.where(steady, size / (size - 1), 1) / math.sqrt(1 + 1 / size)
    shares = np.maximum(centred, 0) * stretch**2
    usual = np.maximum([lower_median(noise) for noise in history.noise.T], (0.1 * (1 - _DECAYS)) ** 2)
    drift = shares / np.maximum(history.noise, usual).T

    # Until steps have shown the dimension of the noise, it is taken to be low.
    steps = lower_median(history.steps)
    weight = max(1 - SLOW**steps, 1 - SLOW)
    power = (lower_median(history.power) + 0.004 * (1 - weight)) / weight
    spread, rarity = min(max(math.sqrt(power), _LEAST_SPREAD), 1.0), _RARITY + math.log(n)
    limit = 1 + 2 * spread * math.sqrt(rarity) + 2 * spread**1.7 * rarity  # The tail of a sum of squares.

    inequality = float(np.maximum(centred[1, steady], 0).sum() / (size - 1) / usual[1])
    window = (1 - SLOW) / (1 + SLOW) * (2 - weight) / weight
    lasting = (inequality - 1) * usual[1] / weight**2
    unequal = min(inequality / _INEQUALITY, lasting / _LASTING_SHARE) * (steps >= _STEPS_TO_LAST)
    # Around any panel member, one more than the largest minority and an honest worker is two honest ones.
    reach = min((n - 1) // 2 + 1, n - 1)
    honest_gap = max(lower_median(np.partition(apart, reach)[:, reach]) / (2 * usual[1]) - 1, 0) * window

    products += centres[1] @ centres[1] - along[1] - along[1, panel, None]
    lengths = np.maximum(shares[1], 1e-12)
    lesser = np.sqrt(np.minimum.outer(lengths[panel], lengths) / np.maximum.outer(lengths[panel], lengths))
    # More workers make more pairs to meet by chance, and the biases of shards line up more than noise does.
    chance = (1 / (size + 1) + (_COLLUSION + math.log(n)) * spread) * max(inequality, 1) ** 1.4 * usual[1]
    shared = products * stretch * stretch[panel, None] * lesser / chance
    shared *= step.leader != step.leader[panel, None]

    agreed = _closest_majority(-(history.past[panel] @ history.past.T))
    found = centres, shares, drift, limit, shared, inequality, lasting, unequal, honest_gap, agreed
    return Directions(step, history, *found)


def _closest_majority(apart: Floats) -> Flags:
    """The majority of all workers that lies closest around one panel member. `apart` has a line for each."""
    apart = apart.astype(np.float32)  # So that a processor's rounding does not choose between equals.
    half = apart.shape[1] // 2
    best = apart[np.partition(apart, half)[:, half].argmin()]
    members = np.zeros(len(best), dtype=bool)
    members[np.argsort(best, kind="stable")[: half + 1]] = True
    return members


def _upper_median(values: Floats) -> float:
    return -lower_median(-values)


def _dots(one: Floats, other: Floats) -> Floats:
    dots: Floats = np.einsum("ij,ij->i", one, other)
    return dots


def _lengths(vectors: Floats) -> Floats:
    return np.sqrt(_dots(vectors, vectors))
