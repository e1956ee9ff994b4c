"""The signals of a Byzantine worker. Each compares it with a majority, which must contain honest workers.

A signal has two thresholds. At level 1 the worker is left out of the step, which costs little when wrong. At
`severe` the step also counts towards naming it, so that one is set beyond what honest workers reach.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradward._core.aggregation.rules.distance import FAR_RATIO
from gradward._core.arrays import Flags, Floats, Indices
from gradward._core.detection.geometry import StepGeometry, beyond_minority
from gradward._core.detection.history import DECAYS, SLOW, History, gram_to_distances

# Ratios of lengths are squared, as everywhere.
_TAIL_WIDTHS = 6.0  # Where honest distances vary widely, "far" is this many standard deviations.
_LASTING_FAR, _LASTING_FAR_SEVERE = 4.0, 7.0
_SHORT = 1 / 50
_SUDDEN, _BURST, _HUGE_BURST = 100.0, 25.0, 400.0
_CLEARLY_ALONG = 0.25
_SHRUNK = 1.5  # Honest gradients alone seldom make the typical distance look shrunk by more.
_LONG, _LASTING_LONG = 100.0, 3.0
_OPPOSED, _OPPOSED_SEVERE = 2.5, 3.5  # In standard errors.
# The cosine to one worker is noisier than the mean over many, and need only reach this share.
_PAIR_SHARE = 0.7
_LEAST_COSINE = 0.01
_REPETITION, _REPETITION_RATIO, _REPETITION_SEVERE, _REPETITION_SIZE = 0.6, 2.5, 1.15, 0.6
# Drift is measured in what noise alone gives, and its limits in that measure's own `spread`.
_DRIFT, _DRIFT_SEVERE = 10.0, 25.0
_COLLUSION = 2.5
_LONE_PARTNER = 1.6  # Two workers line up by chance far more often than three.
_LEAST_SPREAD = 0.15
# Equal shards each have a small bias of their own, which shows over many epochs. It stays below this
# share of one step's squared deviation.
LASTING_SHARE = 0.25


@dataclass(frozen=True)
class Signal:
    """One test's level for each worker, with a function that puts a worker's result into words."""

    kind: str
    level: Floats
    severe: float
    explain: Callable[[int], str]
    severe_if_framed: float = 0.0  # See `may_be_framed`.

    def is_severe(self, framed: Flags) -> Flags:
        flags: Flags = self.level >= np.maximum(self.severe, np.where(framed, self.severe_if_framed, 0))
        return flags


@dataclass(frozen=True)
class Drift:
    """Each worker's averaged deviation from the steadiest majority, in units of what noise alone gives."""

    products: Floats  # (2, n, n): fast and slow.
    noisiness: Floats  # (2, n): how much more than typical chance gives this worker, and at least 1.
    overlap: float  # The product that any two workers have from being measured against the same majority.
    inequality: float  # How far that majority's own members are apart. About 1 on equal data.
    pair_inequality: float  # The same, where each pair is measured against its own noise.
    spread: float
    window: float  # What one unit is, as a share of a single step's squared deviation.

    @property
    def lasting_share(self) -> float:
        """How much of the difference between the majority's gradients in one step is there at every step."""
        return (self.inequality - 1) * self.window

    @property
    def lengths(self) -> Floats:
        lengths: Floats = np.maximum(np.diagonal(self.products, axis1=1, axis2=2), 0) / self.noisiness
        return lengths


def measure_drift(geometry: StepGeometry, history: History, grams: Floats) -> Drift:
    """`grams` are the products of the workers' fast and slow averaged deviations, summed over shards."""
    gaps = gram_to_distances(grams[1])
    usual = np.maximum([geometry.typical(noise) for noise in history.noise.T], (1 - DECAYS) ** 2)
    # A worker whose outliers were kept out of the averages is not steady, only absent from them.
    presence = np.clip(history.noise[:, 1] / usual[1], 1e-6, 1)
    steady = _majority(geometry, geometry.to_majority(gaps) / presence**2)
    size = len(steady)
    means = grams[:, :, steady].mean(2)
    centred = grams - means[:, :, None] - means[:, None, :] + means[:, steady].mean(1)[:, None, None]
    # A member of the majority is measured from the rest of it, like everyone else.
    stretch = np.ones(len(gaps))
    stretch[steady] = size / (size - 1)
    scales = stretch / np.sqrt(usual[:, None] * (1 + 1 / size))
    inequality = gaps[steady[:, None], steady].sum() / (size * (size - 1)) / (2 * usual[1])
    # Until steps have shown the dimension of the noise, it is taken to be low.
    filled = geometry.typical(history.filled(SLOW))
    power = (geometry.typical(history.autocorrelation_power) + 0.004 * (1 - filled)) / filled
    pair_noise = np.maximum(history.noise[:, 1, None] + history.noise[:, 1], 1e-12)
    return Drift(
        centred * scales[:, :, None] * scales[:, None, :],
        np.maximum(history.noise / usual, 1).T,
        1 / (size + 1),
        float(inequality),
        float(geometry.to_majority(gaps / pair_noise).min()),
        min(max(math.sqrt(power), _LEAST_SPREAD), 1.0),
        (1 - SLOW) / (1 + SLOW) * (2 - filled) / filled,
    )


def agreement(geometry: StepGeometry, history: History) -> Floats:
    """Each gradient's mean cosine, this step, to the majority that has agreed best so far."""
    majority = _majority(geometry, geometry.to_majority(1 - history.cosines - np.eye(len(history.cosines))))
    others = geometry.leader[:, None] != geometry.leader[majority]
    means: Floats = (geometry.cosines[:, majority] * others).sum(1) / np.maximum(others.sum(1), 1)
    return means


def _majority(geometry: StepGeometry, scores: Floats) -> Indices:
    voters = geometry.voters
    return voters[np.argsort(scores[voters], kind="stable")[: len(voters) // 2 + 1]]


def distance_limit(geometry: StepGeometry, history: History) -> float:
    """The logarithm of the distance ratio at which a gradient is left out at once."""
    deviation = math.sqrt(geometry.typical(history.distance_variability / history.filled(SLOW)))
    return max(math.log(FAR_RATIO), _TAIL_WIDTHS * deviation)


def may_be_framed(geometry: StepGeometry, history: History, bare_majority: bool) -> Flags:
    """The workers that may only look far because a minority crowds around honest gradients.

    That shrinks the typical distance at will. It shows when only a `bare_majority` is left in, or when the
    closest honest pair is much further apart. Others cannot change a gradient's length, so a long one stays
    suspect.
    """
    lasting = history.log_length_ratio - geometry.typical(history.log_length_ratio)
    longer = (geometry.length_ratio > _LONG) | (lasting > math.log(_LASTING_LONG))
    crowded = (geometry.shrinkage > _SHRUNK) & (geometry.distance_ratio < FAR_RATIO * geometry.shrinkage)
    within = geometry.relative_distance < FAR_RATIO
    far = np.maximum(np.exp(history.log_distance_ratio), geometry.distance_ratio) > 2
    flags: Flags = far & ((within & bare_majority) | (crowded & (within | ~longer)))
    return flags


def distance(geometry: StepGeometry, far: float) -> Signal:
    """This step's gradient is far from any majority."""

    def explain(i: int) -> str:
        if geometry.idle:
            return "the others' gradients are zero, and its own is far longer than theirs have been"
        return (
            f"its gradient is {geometry.distance_ratio[i] ** 0.5:.3g} times as far from the others as is "
            f"typical, and {geometry.length_ratio[i] ** 0.5:.3g} times as long"
        )

    return Signal("distance", np.log(geometry.distance_ratio) / far, 1.0, explain, math.inf)


def sudden_change(geometry: StepGeometry, history: History, far: float) -> Signal:
    """The gradient is far beyond where this worker itself used to be."""
    usual = history.usual_log_distance
    jump = np.log(geometry.distance_ratio) - np.maximum(usual, 0)

    def explain(i: int) -> str:
        return (
            f"its gradient jumped to {geometry.distance_ratio[i] ** 0.5:.3g} times the typical distance "
            f"from the others, where {math.exp(usual[i] / 2):.2g} was to be expected of it"
        )

    return Signal("sudden_change", jump / (math.log(_SUDDEN / FAR_RATIO) + far), 1.0, explain, math.inf)


def bursting(geometry: StepGeometry, history: History, cosines: Floats) -> Flags:
    """The gradients that are far longer than any typical one so far, and do not point the others' way.

    A large batch points their way, and a hard sample is no longer than gradients were at the start.
    """
    excess = geometry.log_length + np.log(np.maximum(geometry.length_ratio, 1e-9)) - history.peak
    # Once the others hardly agree, any gradient points their way half of the time.
    along = np.maximum(0.5 * geometry.typical(cosines), _CLEARLY_ALONG * (excess > math.log(_HUGE_BURST)))
    flags: Flags = (excess > math.log(_BURST)) & (cosines < along) & (history.steps_seen > 0)
    return flags


def scatter(geometry: StepGeometry, history: History, far: float) -> Signal:
    """Step after step the gradient is further out than the others, if never by much."""
    leeway = far / math.log(FAR_RATIO)
    # The smaller of past and present, so that a worker is back in as soon as it is back to normal.
    logs = np.minimum(history.log_distance_ratio, 2 * np.log(geometry.distance_ratio))

    def explain(i: int) -> str:
        ratio = math.exp(history.log_distance_ratio[i] / 2)
        return (
            f"its gradients stay {ratio:.3g} times as far from the others as is typical, as added noise or "
            "a much smaller batch would make them"
        )

    severe = math.log(_LASTING_FAR_SEVERE, _LASTING_FAR)
    return Signal("scatter", logs / (leeway * math.log(_LASTING_FAR)), severe, explain, math.inf)


def free_riding(geometry: StepGeometry, history: History, far: float) -> Signal:
    """The gradient is next to nothing, and has been for a while."""
    logs = np.maximum(np.log(np.maximum(geometry.length_ratio, 1e-9)), 2 * history.log_length_ratio)
    limit = math.log(_SHORT) * far / math.log(FAR_RATIO)

    def explain(i: int) -> str:
        return (
            f"it contributes nothing: its gradient is {geometry.length_ratio[i] ** 0.5:.2g} times the "
            "typical length"
        )

    return Signal("free_riding", logs / max(limit, math.log(1e-5)), 1.0, explain)


def angle(geometry: StepGeometry, history: History, averaged: Drift) -> Signal:
    """The gradients point against the others', while those agree among themselves.

    Near the optimum the gradients of fixed shards cancel, so some must point against the rest. How far
    they can goes with the size of the shards' biases.
    """
    errors = history.agreement / np.sqrt(np.maximum(history.agreement_noise, 1e-12))
    cosines = history.agreement / history.filled(SLOW)
    usual = geometry.typical(cosines)

    def explain(i: int) -> str:
        return (
            f"its gradients point against the others': their mean cosine to the majority is "
            f"{cosines[i]:.2f}, where {usual:.2f} is typical"
        )

    least = max(0.2 * usual, 0.5 * averaged.lasting_share, _LEAST_COSINE)
    meaningful = (geometry.typical(errors) > _OPPOSED) & (cosines < -least)
    # A minority can join the majority and oppose one worker, so that worker must also oppose an honest one.
    pairs = np.where(np.eye(len(errors), dtype=bool), 1, history.cosines)
    opposed = beyond_minority(pairs[:, geometry.voters])
    pair_errors = opposed / np.sqrt(
        np.maximum(history.agreement_noise, (1 - SLOW) / 2 * history.autocorrelation_power + 1e-12)
    )
    meaningful &= opposed / history.filled(SLOW) < -_PAIR_SHARE * least
    errors = np.maximum(errors, pair_errors / _PAIR_SHARE)
    return Signal("angle", -errors * meaningful / _OPPOSED, _OPPOSED_SEVERE / _OPPOSED, explain)


def repetition(geometry: StepGeometry, history: History, autocorrelation: Floats) -> Signal:
    """The gradient departs from the others along the same line every step, one way or the other."""
    usual = geometry.typical(history.autocorrelation)

    def explain(i: int) -> str:
        return (
            f"it repeats itself: the cosine between its deviation from the others at one step and the "
            f"next averages {history.autocorrelation[i]:.2f} in size, where {usual:.2f} is typical"
        )

    # The signal ends as soon as the repeating does.
    lately = np.minimum(history.autocorrelation, 1.5 * np.abs(autocorrelation))
    level = lately / max(_REPETITION, _REPETITION_RATIO * usual)
    # A minority can hold the mean at a fixed offset from an honest gradient. If that offset is not small,
    # the other honest workers repeat it too. That worker and the minority can together make up the median
    # deviation, so the yardstick is the next one above it.
    noise = history.noise[:, 0]
    large = noise > _REPETITION_SIZE * np.sort(noise)[(len(noise) + 1) // 2]
    level = np.where(large, level, np.minimum(level, (1 + _REPETITION_SEVERE) / 2))
    return Signal("repetition", level, _REPETITION_SEVERE, explain)


def drift(averaged: Drift) -> Signal:
    """The deviations add up over time, where honest noise cancels."""
    lengths = averaged.lengths.max(0) / max(1.0, averaged.inequality)
    limit = 1 + _DRIFT * averaged.spread

    def explain(i: int) -> str:
        return (
            f"its gradients lean one way: averaged over recent steps they are {lengths[i] ** 0.5:.3g} times "
            f"as far from the majority's as chance would put them"
        )

    severe = (2 + _DRIFT_SEVERE * averaged.spread) / limit
    return Signal("drift", lengths / limit, severe, explain, LASTING_SHARE / averaged.window / limit)


def shared_drift(geometry: StepGeometry, averaged: Drift) -> Floats:
    """For each pair with separate votes, the drift that both have in one direction. 1 is suspect."""
    lengths = np.maximum(np.diagonal(averaged.products[1]), 1e-12)
    lesser = np.sqrt(np.minimum.outer(lengths, lengths) / np.maximum.outer(lengths, lengths))
    # More workers make more pairs to meet by chance, and the biases of shards line up more than noise does.
    limit = averaged.overlap + (_COLLUSION + math.log(len(lengths))) * averaged.spread
    limit *= max(1.0, averaged.inequality) ** 1.4
    levels: Floats = averaged.products[1] * lesser * (geometry.leader[:, None] != geometry.leader) / limit
    return levels


def collusion(shared: Floats) -> Signal:
    """Workers drift the same way. Never severe by itself: anyone can drift along with an honest worker."""

    def explain(i: int) -> str:
        return f"it drifts the same way as {np.count_nonzero(shared[i] >= 1)} other workers"

    second, first = np.sort(shared)[:, -2:].T
    return Signal("collusion", np.maximum(first / _LONE_PARTNER, second), math.inf, explain)
