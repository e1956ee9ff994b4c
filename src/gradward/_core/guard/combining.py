"""Makes the update once it is settled whose gradients count, with worker momentum and clipping."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from gradward._core.aggregation.rows import Layout, Rows, RuleContext
from gradward._core.aggregation.rule import Rule, max_tolerance, rule_uses, run_rule
from gradward._core.aggregation.rules.distance import FAR_RATIO
from gradward._core.arrays import Flags, Floats, Indices
from gradward._core.detection.sizes import SizeHistory
from gradward._core.guard.settings import Settings
from gradward._core.guard.step import StepMeasurements


@dataclass(frozen=True)
class Momentum:
    """Worker momentum: one running average for each worker, over the columns of `layout`."""

    averages: torch.Tensor
    layout: Layout

    def rows(self, like: Rows) -> Rows:
        return Rows.of([self.averages], self.layout, like.total)


def advanced(before: Momentum | None, rows: Rows, workers: Indices, decay: float, scale: float) -> Momentum:
    """The averages after `workers` have sent `rows`, at loss scale `scale`. They start from zero."""
    dtype = torch.promote_types(rows.dtype, torch.float32)
    averages = torch.zeros((rows.n, rows.width), dtype=dtype, device=rows.device)
    if before is not None and before.layout.plan == rows.layout.plan:
        averages.copy_(before.averages)
    elif before is not None:
        # DDP regroups its buckets after the first step, which moves columns between ranks.
        for old, new in zip(before.averages, averages, strict=True):
            whole = new.new_zeros(rows.layout.whole_width)
            before.layout.put(old, whole)
            new.copy_(rows.layout.take(rows.total(whole)))
    for columns, block in rows.pieces():
        for worker in workers:
            averages[worker, columns].mul_(decay).add_(
                block.data[block.index[worker]], alpha=(1 - decay) / scale
            )
    largest = torch.finfo(dtype).max
    return Momentum(averages.clamp_(-largest, largest), rows.layout)


MEDIAN = Rule("median")


@dataclass(frozen=True)
class Choice:
    """The rule that a step runs, the f that it runs with, and the workers whose gradients it gets."""

    rule: Rule
    f: int
    counted: Flags


def choose_rule(settings: Settings, present: Flags, usable: Flags, named: Flags, f: int) -> Choice:
    """How a static rule is to run, if `f` of the `usable` gradients may be bad.

    A verdict may be wrong, so it does not lower `f`. If the rule cannot withstand `f` without the named
    workers' gradients, they stay in, and it outvotes them.
    """
    rule, usable = settings.rule, present & usable
    count, counted = int(usable.sum()), usable & ~named
    f = min(f, max_tolerance(rule, count))
    if rule.needs(f) > counted.sum():
        counted = usable
    return Choice(rule if rule.needs(f) <= count else MEDIAN, f, counted)


def apply_rule(
    rule: Rule,
    measured: StepMeasurements,
    context: RuleContext,
    decay: float,
    before: Momentum | None,
    cap: float | None,
) -> tuple[torch.Tensor, Momentum | None]:
    """The update, at the rows' own loss scale. State and radii are in unscaled units.

    `cap` is as `length_cap` gives it, if the rows must be clipped.
    """
    rows, momentum, scale = measured.rows, None, measured.scale or 1.0
    if decay:
        momentum = advanced(before, rows, context.senders, decay, scale)
        rows = momentum.rows(rows).select(context.senders)
    elif scale != 1 and (rule_uses(rule, "centered_clipping") or "radius=" in rule.name):
        rows = rows.select(context.senders).scaled(np.full(len(context.senders), 1 / scale))
    else:
        rows, scale = rows.select(context.senders), 1.0
    if cap is not None:
        factors = clip_factors(rows, np.ones(rows.n, dtype=bool), cap - math.log2(scale))
        rows = rows.scaled(factors) if factors.min() < 1 else rows
    update = run_rule(rule, rows, context)
    return (update if scale == 1 else update * scale).to(measured.rows.dtype), momentum


def peak_length(measured: StepMeasurements, history: SizeHistory) -> float:
    """log2 of the median worker's greatest length in the run, at this step's loss scale."""
    return history.typical_peak() / math.log(2) + math.log2(measured.scale or 1)


def length_cap(measured: StepMeasurements, usable: Flags, f: int, history: SizeHistory) -> float:
    """For when the honest gradients may be no majority: log2 of a length that bad ones cannot raise.

    That is three times the median worker's longest gradient, or the shortest one of this step if that is
    longer and there are more than `f`.
    """
    lengths, known = measured.rows.norms().log2(), np.array([peak_length(measured, history)])
    known = known[np.isfinite(known)]
    lengths = lengths[usable & np.isfinite(lengths)]
    if len(lengths) > f or (len(lengths) and not len(known)):
        known = np.append(known, lengths.min())
    return float(known.max(initial=-math.inf)) + math.log2(FAR_RATIO) / 2


def clip_factors(rows: Rows, counted: Flags, cap: float) -> Floats:
    """What cuts each of the `counted` rows to a length of 2 ** cap, and the rest to zero."""
    with np.errstate(invalid="ignore"):
        return np.where(counted, np.exp2(np.fmin(cap - rows.norms().log2(), 0)), 0)
