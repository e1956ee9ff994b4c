"""Makes the update, once it is settled whose rows count."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from gradward._aggregation.kernels.block import Flags, Floats
from gradward._aggregation.layout import Layout
from gradward._aggregation.rows import Rows
from gradward._aggregation.rule import Rule
from gradward._aggregation.rules.instant import FAR
from gradward._aggregation.turn import Turn
from gradward._detection.detector import Detector
from gradward._guard.look import Look
from gradward._guard.momentum import Momentum, advanced
from gradward._guard.settings import Settings

MEDIAN = Rule("median")


@dataclass(frozen=True)
class Choice:
    """How a static rule is to run."""

    rule: Rule
    f: int
    counted: Flags


def choose(settings: Settings, present: Flags, unproven: Flags, named: Flags) -> Choice:
    """Proof lowers f, and suspicion does not.

    If the rule cannot do without the suspects' rows at the same f, they stay in: it withstands them, and
    without them it would withstand less. Where workers come and go, a suspect is barred and has no row.
    """
    rule, counted = settings.rule, present & unproven & ~named
    f = max(settings.tolerance - int(np.count_nonzero(present & ~unproven)), 0)
    if rule.f is None or not present.all() or settings.planned:
        f = min(f, rule._most(int(counted.sum())) or 0)
    if rule.needs(f) > counted.sum() and present.all():
        counted = unproven
    return Choice(rule if rule.needs(f) <= counted.sum() else MEDIAN, f, counted)


def apply_rule(
    rule: Rule, look: Look, turn: Turn, decay: float, before: Momentum | None
) -> tuple[torch.Tensor, Momentum | None]:
    """The update, at the rows' own loss scale. State and radii are in unscaled units."""
    rows, momentum, scale = look.rows, None, look.scale or 1.0
    if decay:
        momentum = advanced(before, rows, turn.senders, decay, scale)
        rows = momentum.rows(rows).select(turn.senders)
    elif scale != 1 and (rule._uses("centered_clipping") or "radius=" in rule.name):
        rows = rows.select(turn.senders).scaled(np.full(len(turn.senders), 1 / scale))
    else:
        rows, scale = rows.select(turn.senders), 1.0
    update = rule._apply(rows, turn)
    return (update if scale == 1 else update * scale).to(look.rows.dtype), momentum


def weighted_mean(
    rows: Rows, weights: Floats, rare_weights: Floats, sizes: Sequence[int], rare: Floats
) -> torch.Tensor:
    """The columns of the `rare` parameters are averaged with weights of their own."""
    update = rows.average(weights)
    if rare.any() and not np.array_equal(weights, rare_weights):
        other, ends = rows.average(rare_weights), np.cumsum(sizes)
        for index in np.flatnonzero(rare).tolist():
            for columns in _held(rows.layout, ends[index] - sizes[index], ends[index]):
                update[columns] = other[columns]
    return update


def _held(layout: Layout, start: int, stop: int) -> Iterator[slice]:
    offset = 0
    for first, length in layout.runs:
        low, high = max(start, first), min(stop, first + length)
        if low < high:
            yield slice(offset + low - first, offset + high - first)
        offset += length


def restrain(look: Look, counted: Flags, detector: Detector) -> tuple[Look, Flags]:
    """For when too few ranks have data to outvote a bad one: suspects stay out, and no row may be long."""
    if look.assessment is None and (cleared := counted & (detector.case.out == 0)).any():
        counted = cleared
    lengths, past = look.rows.norms().log2(), detector.history
    known = past.peak[past.seen > 0] / math.log(4)
    if counted.sum() > 1 or not len(known):
        known = np.append(known, lengths[counted].min())
    with np.errstate(invalid="ignore"):
        factors = np.where(look.finite, np.exp2(np.fmin(known.max() + math.log2(FAR) / 2 - lengths, 0)), 0)
    return (replace(look, rows=look.rows.scaled(factors)) if factors[counted].min() < 1 else look), counted
