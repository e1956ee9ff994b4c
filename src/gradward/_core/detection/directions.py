"""Signals from the gradients' directions over time: where they lean, and whom they oppose."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from gradward._core.arrays import Flags, Floats, lower_median
from gradward._core.detection.geometry import (
    RESOLUTION,
    Changes,
    StepGeometry,
    closest_majority,
    dots,
    two_largest,
)
from gradward._core.detection.records import FAST, NEARLY, SLOW, Record, Signal, Test, blend, filled
from gradward._core.detection.summaries import CELLS

_DECAYS = np.array([FAST, SLOW])
# A deviation enters the averages at no more than this many typical lengths, so one step cannot fill them.
_LONGEST = 1.5
# Noise alone passes the limit for drift about once in e to this power steps.
_RARITY = 12.0
_LEAST_SPREAD = 0.12
_COLLUSION, _LONE_PARTNER = 5.0, 1.6  # Two workers line up by chance far more often than three.
_OPPOSED, _LEAST_COSINE = 3.0, 0.01  # In standard errors, and as a cosine.
# Near the optimum the gradients of unlike workers must cancel. So where workers may differ, a direction is
# opposed only if it never agreed, the others agree this well, and the mean still goes this far their way.
_AGREED, _UNCANCELLED, _OPPOSED_AFTER = 0.04, 0.15, 20
_HAS_AGREED = 2.0  # In standard errors. Unlike data may agree for only a few steps.
_LEAST_UNLIKE = 0.12, 0.025  # The least cosines then: of directions, and of their changes.
_PLAINLY = 0.15  # With this cosine against the others', a trial starts at once.
_MIRRORED = 0.25  # With this one between changes, the others need not agree among themselves.
_STRONGEST_PULL = 30.0  # In typical lengths.
_LAG, _USUAL_LAG, _TIMES_BIAS = 5.0, 3.0, 1.5  # The first two in standard errors.
_PAST_CELLS = CELLS // 2
# Data are plainly unequal when the majority's lasting differences are this far beyond chance, and also this
# share of one step's differences, both squared.
_INEQUALITY, _LASTING_SHARE = 4.0, 0.25
_PAIR_SHARE = 0.75  # The steadiest pairs need only reach this share of the first.
_EQUAL = 2.0  # Up to this far beyond chance, the shards' own biases are nothing to allow for.
_STEPS_TO_LAST = 3
_FEW_LINES = 32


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
    # Its recent directions and their changes, laid over each other with random signs. The product of two
    # workers' shows how well they have agreed, which would otherwise take a number for each pair.
    past: Floats
    # Slow averages of its cosine to the majority: of its direction, and of its change of direction.
    agreement: Floats
    agreement_noise: Floats  # The variance that those would have by chance.
    has_agreed: Floats  # 1 once its directions have clearly gone the majority's way.
    uncancelled: Floats  # Slow average of how far the mean of all gradients went the majority's way.
    power: Floats  # Slow average of a squared cosine between deviations: one over the noise's dimension.
    variation: Floats  # Fast average of the logarithm of its change, over the typical.
    copy_streak: Floats
    lead: Floats  # Slow average of its deviation along the trend,
    lead_noise: Floats  # and the variance that this would have by chance.

    @classmethod
    def blank(cls, n: int) -> Self:
        widths = (
            (),
            (CELLS,),
            (CELLS,),
            (CELLS,),
            (2,),
            (_PAST_CELLS,),
            (2,),
            (2,),
            (),
            (),
            (),
            (),
            (),
            (),
            (),
        )
        return cls(np.zeros(CELLS), *(np.zeros((n, *width)) for width in widths))

    def changes(self, units: Floats) -> Changes:
        return Changes.of(units, self.own)

    def learn(self, found: "Directions") -> None:
        self._learn_deviations(found)
        self._learn_agreement(found)
        step = found.step
        _blend_lines(self.own, FAST, (np.full(len(self.own), 1 - FAST), step.units))
        blend(
            self.variation, np.log(step.change_lengths / lower_median(step.change_lengths)).clip(-1, 1), FAST
        )
        self.copy_streak[:] = np.where(step.copied, self.copy_streak + 1, self.copy_streak // 2)
        self.steps += 1

    def _learn_deviations(self, found: "Directions") -> None:
        step, units, centre = found.step, found.step.units, found.step.centre
        # A deviation is `of_units * units + of_centre * centre`, in yardsticks.
        lengths = np.minimum(step.distances / step.yardstick, _LONGEST)
        of_centre = -lengths / np.maximum(step.distances, RESOLUTION**2)
        of_units = -of_centre * step.lengths
        products = of_units * dots(units, self.fast) + of_centre * (self.fast @ centre)
        blend(self.power, products**2 / np.maximum(lengths**2 * found.fast_squares, 1e-24), SLOW)
        trend = self.trend / max(float(np.linalg.norm(self.trend)), 1e-12)
        leads = of_units * (units @ trend) + of_centre * (centre @ trend)
        blend(self.lead, leads, SLOW)
        self.lead_noise[:] = SLOW**2 * self.lead_noise + ((1 - SLOW) * leads) ** 2
        blend(self.trend, centre, SLOW)
        for averages, decay in (self.fast, FAST), (self.slow, SLOW):
            _blend_lines(averages, decay, ((1 - decay) * of_units, units), ((1 - decay) * of_centre, centre))
        self.noise[:] = _DECAYS**2 * self.noise + ((1 - _DECAYS) * lengths[:, None]) ** 2

    def _learn_agreement(self, found: "Directions") -> None:
        step, changes, agreed = found.step, found.step.changes, found.agreed.astype(float)
        cosines = (np.stack([step.units @ (agreed @ step.units), changes.cosines(agreed)]) - agreed).T
        cosines /= np.maximum(agreed.sum() - agreed, 1)[:, None]
        blend(self.agreement, cosines, SLOW)
        self.agreement_noise[:] = SLOW**2 * self.agreement_noise + ((1 - SLOW) * cosines) ** 2
        self.has_agreed[self.agreement[:, 0] > _HAS_AGREED * np.sqrt(self.agreement_noise[:, 0])] = 1
        pulls = cosines[:, 0] * np.minimum(step.lengths, _STRONGEST_PULL)
        blend(self.uncancelled, np.clip(pulls.mean() / max(pulls[found.agreed].mean(), 1e-12), -1, 1), SLOW)
        # Half the direction and half its change.
        lines = step.units[:, :_PAST_CELLS] * ((1 + changes.of_units) / 2)[:, None]
        _blend_lines(lines, 1, (changes.of_averages / 2, self.own[:, :_PAST_CELLS]))
        lines *= step.random.choice([-1.0, 1.0], _PAST_CELLS) * math.sqrt((1 - SLOW) * CELLS / _PAST_CELLS)
        self.past *= math.sqrt(SLOW)
        self.past += lines


@dataclass(frozen=True)
class Directions:
    """What the averages of earlier steps show of the workers in this one."""

    step: StepGeometry
    history: DirectionHistory
    centres: Floats  # The mean of the steadiest majority's averaged deviations: fast, then slow.
    fast_squares: Floats  # The squared lengths of the fast averages.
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

        def opposed(column: int, share: float, alike: bool = False) -> Floats:
            least = max(share * usual[column], _LEAST_COSINE if alike else _LEAST_UNLIKE[column])
            least = max(least, 0 if column else self.lasting / 2)
            agreeing = alike or lower_median(errors[:, column]) > _OPPOSED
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
        flipped &= history.has_agreed == 0
        plain = np.where(alike, opposed(0, 0.2, alike=True), opposed(0, 0.5) * flipped)
        plainly = NEARLY * ((cosines < -_PLAINLY) & (np.array(usual) > _PLAINLY))
        # Where gradients are mostly noise, nothing agrees. But no data turn one's noise against the others'.
        mirrored = np.minimum(-errors[:, 1] / _OPPOSED, -cosines[:, 1] / _MIRRORED) * (usual[1] > -_AGREED)
        changes = np.max([opposed(1, 0.2), plainly[:, 1], mirrored], 0)
        first, second = two_largest(self.shared)
        return [
            Signal("angle", np.maximum(plain, plainly[:, 0]), Test.ANGLE, angle),
            Signal("angle", changes, Test.CHANGE_ANGLE, change_angle),
            Signal("drift", (drift - 1) / (self.limit - 1), Test.DRIFT, leaning, differs=True),
            Signal("drift", np.maximum(first / _LONE_PARTNER, second), Test.DRIFT, collusion, differs=True),
            Signal("slowing", lagging, Test.DRIFT, slowing, differs=True),
        ]


def compare_directions(step: StepGeometry, history: DirectionHistory) -> Directions:
    n, panel, slow = len(step.units), step.panel, history.slow
    squares, products = dots(slow, slow), slow[panel] @ slow.T
    apart = np.maximum(squares + squares[panel, None] - 2 * products, 0)
    steady = closest_majority(apart)
    size, weights = int(steady.sum()), steady / steady.sum()
    centres = np.stack([weights @ history.fast, weights @ slow])
    along = np.stack([history.fast @ centres[0], slow @ centres[1]])
    fast_squares = dots(history.fast, history.fast)
    centred = np.stack([fast_squares, squares]) - 2 * along + dots(centres, centres)[:, None]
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
    # A crowd with small lasting offsets can be the steadiest majority. Honest pairs are still equal.
    pairs = apart / np.maximum(history.noise[:, 1] + history.noise[panel, 1, None], 1e-12)
    inequality = min(inequality, max(float(np.partition(pairs, n // 2)[:, n // 2].min()) / _PAIR_SHARE, 1))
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
    chance = (_COLLUSION + math.log(n)) * spread * max(inequality, 1) ** 1.4
    # A crowd around one gradient draws the centre away from all others alike. They then deviate more than is
    # typical without varying more by themselves, and that much of their deviations is shared by chance.
    unexplained = np.maximum(history.noise[:, 1] / usual[1] / np.exp(2 * history.variation.clip(0)), 1)
    chance = chance + 1 / (size + 1) + 1 - 1 / unexplained
    factors = stretch / np.sqrt(unexplained * usual[1])
    shared = products * factors * factors[panel, None] * lesser / chance
    shared *= step.leader != step.leader[panel, None]

    agreed = closest_majority(-(history.past[panel] @ history.past.T))
    found = (
        centres,
        fast_squares,
        shares,
        drift,
        limit,
        shared,
        inequality,
        lasting,
        unequal,
        honest_gap,
        agreed,
    )
    return Directions(step, history, *found)


def _blend_lines(averages: Floats, decay: float, *terms: tuple[Floats, Floats]) -> None:
    """Decay each line, and add each term's factor for that line times its vector, or its own line of a table.

    NumPy makes a copy of the table for each product, which costs more than torch's calls if that is large.
    """
    if len(averages) <= _FEW_LINES:
        averages *= decay
        for factors, vectors in terms:
            averages += factors[:, None] * vectors
        return
    lines = torch.from_numpy(averages).mul_(decay)
    for factors, vectors in terms:
        lines.addcmul_(torch.from_numpy(factors)[:, None], torch.from_numpy(vectors))
