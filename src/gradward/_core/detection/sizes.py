"""Signals from sizes: of the whole gradient, of its distance from the others, and of each tensor.

Every yardstick is the median of a number that each worker has by itself, which a minority cannot move outside
the honest workers' range. Sizes, ratios and limits are all natural logarithms.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices, lower_median
from gradward._core.detection.records import FAST, SLOW, Record, Signal, Test, blend, medians
from gradward._core.detection.summaries import LARGEST_LOG, TOKENS, Summaries

# The columns of a table of sizes. The length of each tensor follows, and then the largest value of each.
LENGTH, DISTANCE, TENSORS = range(3)

# The least ratios at which a gradient is left out at once. Tensors of very few values vary far more.
_LONG, _FAR, _LONG_TENSOR, _LARGE_VALUE = np.log([5.0, 3.5, 8.0, 16.0])
_FEW_VALUES = 8
_TOGETHER = 0.57  # Three gradients that are far out the same way need only reach this share of the limit.
# In a job whose sizes vary more, the limit is this many times the largest recent jump from one step to the
# next. It rises with the number of sizes, so that false alarms stay as rare for each step.
_JUMPS, _JUMPS_PER_LOG = 1.3, 0.12
_JUMP_DECAY = 0.995
# Until the jumps are known, no limit is below this, unless enough workers show that lengths vary little.
_FIRST_STEPS, _FIRST_LIMIT = 12, math.log(20)
_ENOUGH_WORKERS, _TIMES_SPREAD = 8, 12.0
# A lasting ratio need only reach this share of the limit, or fall this far below 1.
_LASTING, _SHORT = 0.7, math.log(7)
_USUAL_REACH = 0.4  # How far above what is usual for a worker one step counts towards that.
_LEVEL_SLACK = 0.3  # A level lags while all sizes fall.
_LARGEST_RATIO = 3.5  # One step enters an average with no more.
# Whatever the job's tails, nothing gets in at this many times the median worker's longest gradient, and
# nothing uncut at the next.
_ABOVE_PEAK, _CLIP_ABOVE_PEAK, _PEAK_DECAY = math.log(6), math.log(2), 5e-5
# A fault is this many times the typical size, and, unless it is confined to some tensors, well over the peak.
_GROSS, _GROSS_ABOVE_PEAK, _CONFINED, _ABSURD = np.log([15.0, 2.0, 3.0, 1e4])
MOST_TOKENS = 1000.0  # Times the typical count. More explains no more.
_NEARLY = 0.85  # The share of both limits that makes a near miss.
_CACHED = 1 << 13  # Values of a table.
# No difference between workers' data is taken to explain more: in all, and in one tensor.
_MOST_USUAL, _MOST_USUAL_TENSOR = np.log([20.0, 1000.0])


@dataclass
class SizeHistory(Record):
    """How large each worker's gradients have been, and how much that varies."""

    steps: Floats  # Those with a gradient that was not zero.
    peak: Floats  # Its greatest length, plus LARGEST_LOG. It sinks very slowly.
    last: Floats  # Its last sizes that were not zero, plus LARGEST_LOG.
    level: Floats  # Fast average of those, over the steps without a fault.
    jumps: Floats  # The largest rise from one step to the next, slowly forgotten.
    recent: Floats  # Fast average of its ratios to the typical.
    usual: Floats  # Slow average of them, over the steps on which it was no outlier.

    @classmethod
    def blank(cls, n: int, tensors: int) -> Self:
        return cls(np.zeros(n), np.zeros(n), *np.zeros((5, n, TENSORS + 2 * tensors)))

    @property
    def tensors(self) -> int:
        return int(self.last.shape[1] - TENSORS) // 2

    def typical_peak(self) -> float:
        """The median worker's greatest length, or minus infinity until most have sent something."""
        peak = (
            lower_median(self.peak[self.peak > 0]) if 2 * np.count_nonzero(self.peak) > len(self.peak) else 0
        )
        return peak - LARGEST_LOG if peak else -math.inf

    def or_last(self, sizes: Floats) -> Floats:
        """Zeros say nothing of a worker's usual size, so its last sizes take their place."""
        if not (zero := sizes == -np.inf).any():
            return sizes
        last = self.last[:, : sizes.shape[1]]
        return np.where(zero & (last > 0), last - LARGEST_LOG, sizes)

    def learn(self, found: "Sizes", alike: Flags) -> None:
        """A few workers at a time, whose lines stay in the processor's cache through all the passes."""
        for start in range(0, len(alike), count := max(_CACHED // self.last.shape[1], 1)):
            lines = slice(start, start + count)
            part = SizeHistory(*(each[lines] for each in vars(self).values()))
            part._learn(found, lines, alike[lines])

    def _learn(self, found: "Sizes", lines: slice, alike: Flags) -> None:
        usual, gross = found.usual[lines], found.gross[lines, None]
        sent, first = np.isfinite(found.own[lines]), self.last == 0
        own, ratios = (
            _but(found.own[lines] + LARGEST_LOG, ~sent, self.last),
            _but(found.ratios[lines], ~sent, usual),
        )
        fault = gross & ~first
        self.jumps *= _JUMP_DECAY
        np.maximum(self.jumps, _but(own - self.last, first | fault, 0), out=self.jumps)
        if not sent.all():
            # A tensor that some batches do not reach at all, such as an expert's, varies without bound.
            np.maximum(
                self.jumps, _LONG_TENSOR * (sent[:, :1] & sent[:, 1:2] & ~sent & ~first), out=self.jumps
            )
        calm = (~found.jumped[lines] * np.maximum(1 - SLOW, 1 / (self.steps + 1)))[:, None]
        plausible = np.minimum(ratios, most := _most_usual(ratios.shape[1]))
        # Once it has settled, bursts must not raise it.
        reach = np.where(self.steps < _FIRST_STEPS, np.inf, _USUAL_REACH)[:, None]
        usual = usual + calm * np.minimum(np.maximum(plausible, -most) - usual, reach)
        blend(self.recent, ratios.clip(-_LARGEST_RATIO, _LARGEST_RATIO), FAST)
        # What lasts soon becomes usual, even if it was left out at first. Only a fault never does.
        lasting = np.maximum(usual, np.minimum(self.recent - _USUAL_REACH, plausible))
        usual = _but(lasting, gross | found.loud[lines, None], usual)
        level = _but(FAST * self.level + (1 - FAST) * own, fault, self.level)
        # What a worker that may differ shows twice from the start is what its data give.
        if (settled := found.confined[lines] & (self.steps == 1) & ~alike).any():
            settled &= (self.level != self.last).any(1)
            usual, level = _but(usual, settled[:, None], plausible), _but(level, settled[:, None], own)
        if first.any():
            level = np.where(first, (own - gross * np.maximum(ratios, 0)) * sent, level)
        np.maximum(self.peak - _PEAK_DECAY, own[:, LENGTH], out=self.peak)
        self.steps += sent[:, LENGTH]
        self.usual[:], self.level[:], self.last[:] = usual, level, own


def token_allowance(summaries: Summaries, ratios: Floats) -> Floats:
    """The part of each length's ratio to the typical that its number of tokens explains.

    A summed loss makes the length grow with up to that number, and a mean makes it fall with up to its root.
    """
    tokens = summaries.batches[:, TOKENS]
    if 2 * np.count_nonzero(known := tokens > 0) <= len(tokens):
        return np.zeros(len(tokens))
    more = np.log(np.where(known, tokens / lower_median(tokens[known]), 1).clip(1 / MOST_TOKENS, MOST_TOKENS))
    explained: Floats = np.clip(ratios, np.minimum(more, -more / 2), np.maximum(more, -more / 2))
    return explained


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """One step's sizes, held against the job's limits."""

    tensors: Mapping[str, int]
    own: Floats  # Each worker's by itself. For DISTANCE, that from its own running average.
    typical: Floats
    ratios: Floats  # To the typical. Zero where there is nothing to compare.
    usual: Floats  # As in the history. A worker's first gradient shows them, if it is plausible.
    limits: Floats  # For each column,
    own_tails: Flags  # and whether a worker's may be wider, as its own jumps make them.
    reach: Floats  # Those.
    excess: Floats  # Each ratio as a share of its limit, less what is usual for a worker that may differ.
    lasting: Floats  # The same for the ratios' averages.
    above_peak: Floats  # Each length over the median worker's greatest.
    towering: Flags  # So far above that no tails explain it.
    short: Floats  # The level of `free_riding`.
    loud: Flags  # Longer than any difference between data explains.
    jumped: Flags  # Beyond a limit even for this worker itself.
    gross: Flags  # So far beyond that a fault is the likely cause.
    faulty: Flags  # For each column, whether that size by itself is so far beyond.
    confined: Flags  # Whether most of its tensors are of ordinary size.

    @property
    def names(self) -> list[str]:
        return list(self.tensors)

    @property
    def absurd(self) -> Flags:
        """So large that no batch can explain it."""
        flags: Flags = self.ratios[:, LENGTH] >= _ABSURD
        return flags

    @property
    def nearly_confined(self) -> Flags:
        """Whether some tensor is nearly a fault, in a gradient of ordinary length."""
        near = (self.excess >= _NEARLY) & (self.ratios >= _GROSS * _NEARLY)
        flags: Flags = near[:, TENSORS:].any(1) & (self.ratios[:, LENGTH] < _CONFINED)
        return flags

    @property
    def rare(self) -> Flags:
        """For each worker and tensor: whether it trains that tensor, and most workers never have."""
        lengths = slice(TENSORS, TENSORS + len(self.names))
        flags: Flags = np.isfinite(self.own[:, lengths]) & np.isinf(self.limits[lengths])
        return flags

    def clipped_weights(self, own_parts: Flags) -> Floats:
        """Weights with which no gradient pulls much harder than the median worker's ever has.

        Each is also cut to the limit for its length, unless it trains `own_parts` of the model: the typical
        length is no measure for those.
        """
        ratios = self.ratios[:, LENGTH]
        over = np.minimum(self.above_peak - _CLIP_ABOVE_PEAK, ratios - _LONG)
        over = np.where(own_parts, over, np.maximum(over, ratios - self.limits[LENGTH]))
        weights: Floats = np.exp(-np.clip(over, 0, 100)) * (self.above_peak < np.inf)
        return weights

    def worst_column(self, i: int) -> int:
        """The size in which a worker stands out most."""
        levels = np.maximum(self.excess[i], self.lasting[i])
        return int(levels.argmax()) if levels.max() >= self.short[i] else LENGTH

    def worst_tensors(self, i: int) -> Indices:
        """The tensors in which it is beyond a limit, the worst first."""
        levels = np.maximum(self.excess[i], self.lasting[i])[TENSORS:].reshape(2, -1).max(0)
        order: Indices = np.argsort(-levels, kind="stable")[: np.count_nonzero(levels >= 1)]
        return order

    def describe(self, i: int, column: int) -> str:
        times = f"{math.exp(min(self.ratios[i, column], 700)):.3g} times"
        if column == DISTANCE:
            length = math.exp(min(self.ratios[i, LENGTH], 700))
            return f"{times} as far from the others as is typical, and {length:.3g} times as long"
        if column == LENGTH:
            return f"{times} as long as is typical"
        largest, tensor = divmod(column - TENSORS, len(self.names))
        what = "as large as is typical in one value of" if largest else "as long as is typical in"
        return f"{times} {what} {self.names[tensor]!r}"

    def signals(self, own_data: Flags) -> list[Signal]:
        def far(i: int) -> str:
            return f"its gradient is {self.describe(i, int(self.excess[i, :TENSORS].argmax()))}"

        def tensor(i: int) -> str:
            return f"its gradient is {self.describe(i, TENSORS + int(self.excess[i, TENSORS:].argmax()))}"

        def scatter(i: int) -> str:
            return f"step after step its gradient is about {self.describe(i, int(self.lasting[i].argmax()))}"

        def free_riding(i: int) -> str:
            return f"it contributes nothing: its gradient is {self.describe(i, LENGTH)}"

        whole = np.maximum(
            self.excess[:, :TENSORS].max(1), np.where(self.towering, self.above_peak / _ABOVE_PEAK, 0)
        )
        return [
            Signal("distance", whole * ~own_data, Test.SIZE, far),
            Signal("sudden_change", whole * own_data, Test.SIZE, far),
            Signal("tensor", self.excess[:, TENSORS:].max(1), Test.SIZE, tensor),
            Signal("free_riding", self.short, Test.SIZE, free_riding, differs=True),
            Signal("scatter", self.lasting.max(1), Test.SIZE, scatter, differs=True),
        ]


def compare_sizes(
    own: Floats,
    distances: Floats,
    together: Floats,
    history: SizeHistory,
    tensors: Mapping[str, int],
    *,
    alike: Flags,
    own_tails: Flags,
    peak: float,
) -> Sizes:
    """`own` is the table of sizes, and `distances` each gradient's from the others, over the typical.

    `together` is how far it is out in a direction that others share. A worker that need not be `alike`
    is held to what is usual for it, and one with `own_tails` also to its own tails.
    `peak` is `typical_peak` of all the job's workers.
    """
    typical, sent = medians(history.or_last(own)), np.isfinite(own)
    with np.errstate(invalid="ignore"):
        ratios = _but(own - typical, ~(sent & np.isfinite(typical)), 0)
    ratios[:, DISTANCE] = distances
    limits = np.where(np.isfinite(typical), _limits(history, tensors, ratios[:, LENGTH]), np.inf)
    reach = np.broadcast_to(limits, own.shape)
    # In a tensor that some workers do not train, the median says little, and a minority may decide it.
    partial = ((own == -np.inf) & sent[:, :1]).any(0) & (np.arange(own.shape[1]) >= TENSORS)
    if own_tails.any() or partial.any():
        reach = np.maximum(limits, (own_tails[:, None] | partial) * _times_jumps(own.size) * history.jumps)
    usual = history.usual
    if (first := history.last == 0).any():
        usual = np.where(first & _plausible(ratios, len(tensors)), ratios, usual)
    # So a tensor is an outlier only if it has also grown against the worker's own level.
    growth = _but(own + LARGEST_LOG - history.level + _LEVEL_SLACK, first, np.where(partial, 0, np.inf))
    growth[:, :TENSORS] = np.inf
    grown = np.minimum(ratios, growth)
    jumps = np.maximum(np.minimum(ratios - np.maximum(usual, 0), growth), -LARGEST_LOG) / reach
    if alike.any():
        excess = np.maximum(grown, -LARGEST_LOG) / (
            np.where(partial, reach, limits) if partial.any() else limits
        )
        excess = _but(excess, ~alike[:, None], jumps)
    else:
        excess = jumps.copy()
    together = (together - ~alike * np.maximum(usual[:, DISTANCE], 0)) / (_TOGETHER * reach[:, DISTANCE])
    excess[:, DISTANCE] = np.maximum(excess[:, DISTANCE], together)

    peak = max(peak, typical[LENGTH])
    # While most workers have sent nothing but zeros, nothing shows how long a gradient may be.
    above_peak = (
        own[:, LENGTH] - peak if math.isfinite(peak) else np.where(np.isfinite(own[:, LENGTH]), np.inf, 0)
    )
    towering = (above_peak >= _ABOVE_PEAK) & (ratios[:, LENGTH] >= _FIRST_LIMIT)
    # Being that long is harm, even if it is usual for the worker.
    loudness = ratios[:, LENGTH] / np.maximum(reach[:, LENGTH], _GROSS) * (above_peak >= 0)
    excess[:, LENGTH], loud = np.maximum(excess[:, LENGTH], loudness * (loudness >= 1)), loudness >= 1
    # The smaller of past and present, so that a worker is back in as soon as it is back to normal.
    lasting = np.minimum(history.recent, 2 * ratios) / (_LASTING * limits)
    shortfall = -np.maximum(ratios[:, LENGTH], 2 * history.recent[:, LENGTH])
    short = shortfall / max(_SHORT, min(limits[LENGTH], _LARGEST_RATIO * 1.5))

    beyond = (excess >= 1) & (grown >= _gross_ratios(len(tensors)))
    confined = np.zeros(len(own), dtype=bool)
    if len(outliers := np.flatnonzero(beyond[:, TENSORS:].any(1))):
        lengths = ratios[outliers, TENSORS : TENSORS + len(tensors)]
        confined[outliers] = (len(tensors) > 1) & (medians(lengths.T) < _CONFINED)
    gross = confined | (loud & (above_peak >= _GROSS_ABOVE_PEAK)) | towering
    jumped = (jumps.max(1) >= 1) | towering | loud
    return Sizes(
        tensors=tensors,
        own=own,
        typical=typical,
        ratios=ratios,
        usual=usual,
        limits=limits,
        own_tails=own_tails,
        reach=reach,
        excess=excess,
        lasting=lasting,
        above_peak=above_peak,
        towering=towering,
        short=short,
        loud=loud,
        jumped=jumped,
        gross=gross,
        faulty=beyond,
        confined=confined,
    )


def fault_sizes(history: SizeHistory, worker: int, tensors: Mapping[str, int], own_tails: bool) -> Floats:
    """What makes each of a worker's next `tensor_sizes` a fault, as far as that can be known beforehand.

    It must exceed both lines: the first as a ratio to the typical, and the second by itself.
    """
    limits = np.maximum(_limits(history, tensors, np.zeros(1)), _gross_ratios(len(tensors)))
    reach = np.maximum(limits, own_tails * _times_jumps(history.jumps.size) * history.jumps[worker])
    level = history.level[worker] - LARGEST_LOG - _LEVEL_SLACK
    known = reach + np.maximum(history.usual[worker], 0), reach + level
    return np.where(history.last[worker] == 0, [[_MOST_USUAL_TENSOR], [-np.inf]], known)[:, TENSORS:]


def _but(values: Floats, where: Flags, other: Floats | float) -> Floats:
    """`values`, but `other` in those places. In a healthy step there are none, and this makes no copy."""
    return np.where(where, other, values) if where.any() else values


@functools.cache
def _gross_ratios(tensors: int) -> Floats:
    return np.repeat([_GROSS, _GROSS + _LARGE_VALUE - _LONG_TENSOR], [TENSORS + tensors, tensors])


@functools.cache
def _most_usual(columns: int) -> Floats:
    most: Floats = np.full(columns, _MOST_USUAL_TENSOR)
    most[LENGTH], most[DISTANCE] = _MOST_USUAL, LARGEST_LOG
    return most


def _plausible(ratios: Floats, tensors: int) -> Flags:
    """Whether other data could explain each ratio. They do not lengthen just one tensor by much."""
    lengths = np.sort(ratios[:, TENSORS : TENSORS + tensors])
    alone = (lengths[:, -1] >= _GROSS) & (lengths[:, :-1].max(1, initial=0) < _CONFINED) & (tensors > 1)
    plausible: Flags = ratios < np.where(alone[:, None], _GROSS, _most_usual(ratios.shape[1]))
    return plausible


def _times_jumps(count: int) -> float:
    return _JUMPS + _JUMPS_PER_LOG * math.log(count)


def _limits(history: SizeHistory, tensors: Mapping[str, int], lengths: Floats) -> Floats:
    """`lengths` are this step's, over the typical."""
    few = 1 + (np.fromiter(tensors.values(), float) < _FEW_VALUES)
    least = np.concatenate([[_LONG, _FAR], _LONG_TENSOR * few, _LARGE_VALUE * few])
    if lower_median(history.steps) < _FIRST_STEPS:
        first = np.full(len(least), _FIRST_LIMIT)
        if len(lengths) >= _ENOUGH_WORKERS:
            first[:TENSORS] = min(_TIMES_SPREAD * lower_median(np.abs(lengths)), _FIRST_LIMIT)
        least = np.maximum(least, first)
    jumps = medians(history.jumps)
    jumps[DISTANCE] = jumps[:TENSORS].max()
    limits: Floats = np.maximum(least, _times_jumps(history.jumps.size) * jumps)
    return limits
