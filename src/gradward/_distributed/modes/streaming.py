"""FSDP2 for a gradient too large to keep until the end of the backward pass.

Each unit's gradients are dropped as soon as they are in. What stays is a keyed sketch of each parameter, on
which the guard judges, and the unit's update with the last step's worker weights. If this step lowers a
worker's weight much, the update is the coordinate-wise median instead, which was kept as well.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gradward._core import (
    MEDIAN,
    Engine,
    Outcome,
    Rows,
    RuleContext,
    Settings,
    Sketcher,
    choose_rule,
    is_coordinate_wise,
    length_cap,
    run_rule,
)

_CELLS, _LEAST_CELLS = 8192, 64  # For each parameter: over all ranks, and on one.
_LEAST_WEIGHT_RATIO = 0.5  # Last step's weights stand unless one of them has fallen below this share.


@dataclass(frozen=True)
class Candidates:
    """A unit's update with the last step's worker weights, and the median for when those no longer hold."""

    weighted: torch.Tensor
    fallback: torch.Tensor


def can_stream(settings: Settings) -> bool:
    rule = settings.rule
    return settings.action == "watch" or (
        not settings.momentum and (rule.name == "auto" or is_coordinate_wise(rule))
    )


class Stream:
    """Keeps a sketch of each unit's gradients, and both updates that the step may turn out to need."""

    def __init__(self, n: int) -> None:
        self._weights = np.ones(n)
        self._cells = max(_LEAST_CELLS, _CELLS // n // 8 * 8)
        self._sketcher = Sketcher(b"", self._cells)

    def sketch(self, engine: Engine, block: torch.Tensor) -> torch.Tensor:
        key = hashlib.sha256(b"units " + engine.summariser.sketcher.key).digest()
        if self._sketcher.key != key:
            self._sketcher = Sketcher(key, self._cells)
        if block.shape[1] <= self._cells:
            return block.to(torch.float64, copy=True)
        return self._sketcher(Rows.of([block]))

    def candidates(self, engine: Engine, blocks: Sequence[torch.Tensor]) -> Candidates:
        """Changes the blocks. The sketches have recorded the values that are not finite.

        Those become zeros, which reach the update only through a rule that outvotes them. Leaving their rows
        out instead could leave the bad ones a majority.
        """
        rows, named = Rows.of([block.nan_to_num_(0, 0, 0) for block in blocks]), engine.named
        unproven = ~engine.roster.flags(engine.roster.proven)
        if engine.settings.rule.name in ("auto", "mean"):
            kept = np.flatnonzero(unproven)  # A verdict may be wrong, so the named keep their vote.
            weights = self._weights * ~named
            fallback = run_rule(MEDIAN, rows.select(kept), RuleContext(0, kept))
            return Candidates(rows.average(weights) if weights.any() else fallback, fallback)
        choice = choose_rule(
            engine.settings, np.ones(engine.n, dtype=bool), unproven, named, engine.tolerance
        )
        kept = np.flatnonzero(choice.counted)
        update = run_rule(choice.rule, rows.select(kept), RuleContext(choice.f, kept))
        return Candidates(update, update)

    def pick(self, engine: Engine, outcome: Outcome, candidates: Sequence[Candidates]) -> list[torch.Tensor]:
        measured, counted = outcome.measured, outcome.weights > 0
        weights_hold = (outcome.weights >= _LEAST_WEIGHT_RATIO * self._weights).all()
        # Too few rows were judged to outvote a bad one. The engine would clip them, but they are gone.
        if measured.assessment is None or len(measured.assessment.workers) <= 2 * engine.tolerance:
            cap = length_cap(measured, measured.finite, engine.tolerance, engine.detector.sizes)
            weights_hold &= engine.n < 3 or (measured.rows.norms().log2()[counted] <= cap).all()
        # One gradient that is not finite says nothing of the next.
        self._weights = np.where(measured.finite | engine.named, outcome.weights, self._weights)
        return [each.weighted if weights_hold else each.fallback for each in candidates]
