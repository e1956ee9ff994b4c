"""The signs of a bad worker. Each compares it with a majority, which must contain honest workers.

A sign has two levels. At 1 the worker is left out of the step, which costs little when wrong. At
`severe` the step also counts towards naming it, so that level is set beyond what honest workers reach.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradward._core.aggregation.rules.distance import FAR_RATIO, majority_distance
from gradward._core.arrays import Flags, Floats, Indices
from gradward._core.detection.geometry import StepGeometry, beyond_minority
from gradward._core.detection.history import DECAYS, SLOW, History, apart

# Ratios of lengths are squared, as everywhere.
_TAIL_WIDTHS = 6.0  # Where honest distances swing widely, "far" is this many of their swings instead.
_LASTING_FAR, _LASTING_FAR_GRAVE = 4.0, 7.0
_SHORT = 1 / 50
_SUDDEN, _DWARFS, _TOWERS = 100.0, 25.0, 400.0
_CLEARLY_ALONG = 0.25
_SHRUNK = 1.5  # Honest rows alone seldom make the typical distance look shrunk by more.
_LONG, _LASTING_LONG = 100.0, 3.0
_OPPOSED, _OPPOSED_GRAVE = 2.5, 3.5  # In standard errors.
_PAIR_SHARE = (
    0.7  # The cosine to one worker is noisier than the mean over many, and need only reach this share.
)
_LEAST_COSINE = 0.01
_ECHO, _ECHO_RATIO, _ECHO_GRAVE, _ECHO_SIZE = 0.6, 2.5, 1.15, 0.6
# Drift is measured in what chance gives, and its limits in that measure's own scatter, the wobble.
_DRIFT, _DRIFT_GRAVE = 10.0, 25.0
_COLLUSION = 2.5
_LONE_PARTNER = 1.6  # Two workers line up by chance far more often than three.
_LEAST_WOBBLE = 0.15
# Equal shards each have a small bias of their own, which shows over many epochs. It stays below this
# share of one step's squared deviation.
LASTING_SHARE = 0.25


@dataclass(frozen=True)
class Sign:
    kind: str
    level: Floats
    severe: float
    explain: Callable[[int], str]
    severe_if_framed: float = 0.0  # See `framable`.

    def is_severe(self, framed: Flags) -> Flags:
        flags: Flags = self.level >= np.maximum(self.severe, np.where(framed, self.severe_if_framed, 0))
        return flags


@dataclass(frozen=True)
class Drift:
    """The workers' averaged deviations from the steadiest majority, in units of what chance gives."""

    products: Floats  # (2, n, n): fast and slow.
    noisiness: Floats  # (2, n): how much more than typical chance gives this worker, and at least 1.
    overlap: float  # The product that any two workers have from being measured against the same majority.
    inequality: float  # How far that majority's own members are apart. About 1 on equal data.
    pair_inequality: float  # The same, where each pair is measured against its own noise.
    wobble: float
    window: float  # What one unit is, as a share of a single step's squared deviation.

    @property
    def lasting_share(self) -> float:
        """How much of the difference between the majority's rows in one step is there at every step."""
        return (self.inequality - 1) * self.window

    @property
    def lengths(self) -> Floats:
        lengths: Floats = np.maximum(np.diagonal(self.products, axis1=1, axis2=2), 0) / self.noisiness
        return lengths


def measure_drift(geometry: StepGeometry, past: History, grams: Floats) -> Drift:
    gaps = apart(grams[1])
    usual = np.maximum([geometry.typical(noise) for noise in past.noise.T], (1 - DECAYS) ** 2)
    # A worker whose steps were too loud to enter the averages is not steady, only absent from them.
    presence = np.clip(past.noise[:, 1] / usual[1], 1e-6, 1)
    steady = _majority(geometry, majority_distance(gaps[:, geometry.voters]) / presence**2)
    size = len(steady)
    means = grams[:, :, steady].mean(2)
    centred = grams - means[:, :, None] - means[:, None, :] + means[:, steady].mean(1)[:, None, None]
    # A member of the majority is measured from the rest of it, like everyone else.
    stretch = np.ones(len(gaps))
    stretch[steady] = size / (size - 1)
    scales = stretch / np.sqrt(usual[:, None] * (1 + 1 / size))
    inequality = gaps[steady[:, None], steady].sum() / (size * (size - 1)) / (2 * usual[1])
    # Until steps have shown the dimension of the noise, it is taken to be low.
    filled = geometry.typical(past.filled(SLOW))
    power = (geometry.typical(past.autocorrelation_power) + 0.004 * (1 - filled)) / filled
    return Drift(
        centred * scales[:, :, None] * scales[:, None, :],
        np.maximum(past.noise / usual, 1).T,
        1 / (size + 1),
        float(inequality),
        float(
            majority_distance(
                (gaps / np.maximum(past.noise[:, 1, None] + past.noise[:, 1], 1e-12))[:, geometry.voters]
            ).min()
        ),
        min(max(math.sqrt(power), _LEAST_WOBBLE), 1.0),
        (1 - SLOW) / (1 + SLOW) * (2 - filled) / filled,
    )


def agreement(geometry: StepGeometry, past: History) -> Floats:
    """Each row's mean cosine, this step, to the majority that has agreed best so far."""
    circle = _majority(
        geometry, majority_distance((1 - past.cosines - np.eye(len(past.steps_seen)))[:, geometry.voters])
    )
    others = geometry.leader[:, None] != geometry.leader[circle]
    means: Floats = (geometry.cosines[:, circle] * others).sum(1) / np.maximum(others.sum(1), 1)
    return means


def _majority(geometry: StepGeometry, badness: Floats) -> Indices:
    return geometry.voters[
        np.argsort(badness[geometry.voters], kind="stable")[: len(geometry.voters) // 2 + 1]
    ]


def far_limit(geometry: StepGeometry, past: History) -> float:
    """The logarithm of the farness at which a row is left out at once."""
    distance_variability = math.sqrt(geometry.typical(past.distance_variability / past.filled(SLOW)))
    return max(math.log(FAR_RATIO), _TAIL_WIDTHS * distance_variability)


def framable(geometry: StepGeometry, past: History, bare_majority: bool) -> Flags:
    """The rows that may only look far because a minority crowds around honest rows.

    That shrinks the typical distance at will. It shows when only a `bare_majority` is left in, or when the
    honest pair that is closest is much further apart. A row's length is its own, so a long one has no excuse.
    """
    longer = (geometry.length_ratio > _LONG) | (
        past.log_length_ratio - geometry.typical(past.log_length_ratio) > math.log(_LASTING_LONG)
    )
    crowded = (geometry.shrinkage > _SHRUNK) & (geometry.distance_ratio < FAR_RATIO * geometry.shrinkage)
    within = geometry.relative_distance < FAR_RATIO
    far = np.maximum(np.exp(past.log_distance_ratio), geometry.distance_ratio) > 2
    flags: Flags = far & ((within & bare_majority) | (crowded & (within | ~longer)))
    return flags


def distance(geometry: StepGeometry, far: float) -> Sign:
    """This step's row is far from any majority."""

    def explain(i: int) -> str:
        if geometry.idle:
            return "the others' gradients are zero, and its own is far longer than theirs have been"
        return (
            f"its gradient is {geometry.distance_ratio[i] ** 0.5:.3g} times as far from the others as is "
            f"typical, and {geometry.length_ratio[i] ** 0.5:.3g} times as long"
        )

    return Sign("distance", np.log(geometry.distance_ratio) / far, 1.0, explain, math.inf)


def sudden_change(geometry: StepGeometry, past: History, far: float) -> Sign:
    """The row is far beyond where this worker itself used to be."""
    jump = np.log(geometry.distance_ratio) - np.maximum(past.usual_log_distance, 0)

    def explain(i: int) -> str:
        return (
            f"its gradient jumped to {geometry.distance_ratio[i] ** 0.5:.3g} times the typical distance "
            f"from the others, where {math.exp(past.usual_log_distance[i] / 2):.2g} was to be expected of it"
        )

    return Sign("sudden_change", jump / (math.log(_SUDDEN / FAR_RATIO) + far), 1.0, explain, math.inf)


def flaring(geometry: StepGeometry, past: History, cosines: Floats) -> Flags:
    """The rows that dwarf any typical row of the run so far, and do not point the others' way.

    A large batch points their way, and a hard sample is no longer than gradients were at the start.
    """
    excess = geometry.log_length + np.log(np.maximum(geometry.length_ratio, 1e-9)) - past.peak
    # Once the others hardly agree, any row points their way half of the time.
    along = np.maximum(0.5 * geometry.typical(cosines), _CLEARLY_ALONG * (excess > math.log(_TOWERS)))
    flags: Flags = (excess > math.log(_DWARFS)) & (cosines < along) & (past.steps_seen > 0)
    return flags


def scatter(geometry: StepGeometry, past: History, far: float) -> Sign:
    """Step after step the row is further out than the others, if never by much."""
    leeway = far / math.log(FAR_RATIO)
    # The smaller of past and present, so that a worker is back in as soon as it is back to normal.
    logs = np.minimum(past.log_distance_ratio, 2 * np.log(geometry.distance_ratio))

    def explain(i: int) -> str:
        ratio = math.exp(past.log_distance_ratio[i] / 2)
        return (
            f"its gradients stay {ratio:.3g} times as far from the others as is typical, as added noise or "
            "a much smaller batch would make them"
        )

    severe = math.log(_LASTING_FAR_GRAVE, _LASTING_FAR)
    return Sign("scatter", logs / (leeway * math.log(_LASTING_FAR)), severe, explain, math.inf)


def free_riding(geometry: StepGeometry, past: History, far: float) -> Sign:
    """The row is next to nothing, and has been for a while."""
    logs = np.maximum(np.log(np.maximum(geometry.length_ratio, 1e-9)), 2 * past.log_length_ratio)
    limit = math.log(_SHORT) * far / math.log(FAR_RATIO)

    def explain(i: int) -> str:
        return (
            f"it contributes nothing: its gradient is {geometry.length_ratio[i] ** 0.5:.2g} times the "
            "typical length"
        )

    return Sign("free_riding", logs / max(limit, math.log(1e-5)), 1.0, explain)


def angle(geometry: StepGeometry, past: History, moved: Drift) -> Sign:
    """The rows point against the others', while those agree among themselves.

    Near the optimum the gradients of fixed shards cancel, so some must point against the rest. How far
    they can goes with the size of the shards' biases.
    """
    errors = past.agreement / np.sqrt(np.maximum(past.agreement_noise, 1e-12))
    cosines = past.agreement / past.filled(SLOW)
    usual = geometry.typical(cosines)

    def explain(i: int) -> str:
        return (
            f"its gradients point against the others': their mean cosine to the majority is "
            f"{cosines[i]:.2f}, where {usual:.2f} is typical"
        )

    least = max(0.2 * usual, 0.5 * moved.lasting_share, _LEAST_COSINE)
    meaningful = (geometry.typical(errors) > _OPPOSED) & (cosines < -least)
    # A minority can join the majority and oppose one worker, so that worker must also oppose an honest one.
    opposed = beyond_minority(np.where(np.eye(len(errors), dtype=bool), 1, past.cosines)[:, geometry.voters])
    pair_errors = opposed / np.sqrt(
        np.maximum(past.agreement_noise, (1 - SLOW) / 2 * past.autocorrelation_power + 1e-12)
    )
    meaningful &= opposed / past.filled(SLOW) < -_PAIR_SHARE * least
    errors = np.maximum(errors, pair_errors / _PAIR_SHARE)
    return Sign("angle", -errors * meaningful / _OPPOSED, _OPPOSED_GRAVE / _OPPOSED, explain)


def repetition(geometry: StepGeometry, past: History, autocorrelation: Floats) -> Sign:
    """The row departs from the others along the same line every step, one way or the other."""
    usual = geometry.typical(past.autocorrelation)

    def explain(i: int) -> str:
        return (
            f"it repeats itself: the cosine between its deviation from the others at one step and the "
            f"next averages {past.autocorrelation[i]:.2f} in size, where {usual:.2f} is typical"
        )

    lately = np.minimum(
        past.autocorrelation, 1.5 * np.abs(autocorrelation)
    )  # It ends as soon as the repeating does.
    level = lately / max(_ECHO, _ECHO_RATIO * usual)
    # A minority can hold the mean at a fixed offset from an honest row. If that offset is not small, the
    # other honest rows repeat it too.
    large = past.noise[:, 0] > _ECHO_SIZE * geometry.typical(past.noise[:, 0])
    level = np.where(large, level, np.minimum(level, (1 + _ECHO_GRAVE) / 2))
    return Sign("repetition", level, _ECHO_GRAVE, explain)


def drift(moved: Drift) -> Sign:
    """The deviations add up over time, where honest noise cancels."""
    lengths = moved.lengths.max(0) / max(1.0, moved.inequality)
    limit = 1 + _DRIFT * moved.wobble

    def explain(i: int) -> str:
        return (
            f"its gradients lean one way: averaged over recent steps they are {lengths[i] ** 0.5:.3g} times "
            f"as far from the majority's as chance would put them"
        )

    severe = (2 + _DRIFT_GRAVE * moved.wobble) / limit
    return Sign("drift", lengths / limit, severe, explain, LASTING_SHARE / moved.window / limit)


def shared_drift(geometry: StepGeometry, moved: Drift) -> Floats:
    """For each pair with separate votes, the drift that both have in one direction. 1 is suspect."""
    lengths = np.maximum(np.diagonal(moved.products[1]), 1e-12)
    lesser = np.sqrt(np.minimum.outer(lengths, lengths) / np.maximum.outer(lengths, lengths))
    # More workers make more pairs to meet by chance, and the biases of shards line up more than noise does.
    limit = moved.overlap + (_COLLUSION + math.log(len(lengths))) * moved.wobble
    limit *= max(1.0, moved.inequality) ** 1.4
    levels: Floats = moved.products[1] * lesser * (geometry.leader[:, None] != geometry.leader) / limit
    return levels


def collusion(shared: Floats) -> Sign:
    """Workers drift the same way. Never grave by itself: anyone can drift along with an honest worker."""

    def explain(i: int) -> str:
        return f"it drifts the same way as {np.count_nonzero(shared[i] >= 1)} other workers"

    second, first = np.sort(shared)[:, -2:].T
    return Sign("collusion", np.maximum(first / _LONE_PARTNER, second), math.inf, explain)
