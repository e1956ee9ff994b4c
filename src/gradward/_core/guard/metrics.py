"""`guard.metrics()`: the summary's counts and the latest step's figures, as one flat dict of numbers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from gradward._core.aggregation.rows import Rows
from gradward._core.guard.engine import Engine
from gradward._core.guard.step import Outcome
from gradward._evidence import step_scalars

_OF_A_STEP = ("norm", "spread", "distance")
_OF_A_JOB = ("optimizer_steps", "protected_steps")


class LatestStep:
    """The latest step's figures. Where nobody records them, they are only computed when asked for."""

    def __init__(self, data: Mapping[str, Any] | None = None) -> None:
        self._data = data or {}
        self._deferred: tuple[Engine, Outcome] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LatestStep, (self.data(),)

    @classmethod
    def deferred(cls, engine: Engine, outcome: Outcome) -> "LatestStep":
        """It keeps only what has reached the host's memory, and no gradient."""
        latest, rows = cls(), outcome.measured.rows
        lengths = Rows.of_sketches(torch.empty(rows.n, 0, device="cpu"), 0, rows.norms())
        measured = replace(outcome.measured, rows=lengths)
        latest._deferred = engine, replace(outcome, update=None, measured=measured)
        return latest

    def data(self) -> Mapping[str, Any]:
        if (deferred := self._deferred) is not None:
            engine, outcome = deferred
            self._data, self._deferred = engine.step_data(outcome), None
        return self._data


def flat_metrics(engine: Engine, summary: Mapping[str, Any], latest: LatestStep) -> dict[str, float]:
    """Under the names that the `TensorBoard` receiver uses."""
    tally, data = engine.tally, latest.data()
    numbers = {
        "steps": summary["steps"],
        **{name: summary[name] for name in _OF_A_JOB if name in summary},
        "named_workers": len(summary["named"]),
        "tolerance_left": summary["tolerance_left"],
        "left_out_workers": int(tally.window[:, 0].sum()),
        "left_out_total": int(tally.left_out.sum()),
        "outliers_total": int(tally.outliers.sum()),
        "not_finite_total": int(tally.not_finite.sum()),
        **step_scalars({name: data.get(name) for name in _OF_A_STEP}),
    }
    return {f"gradward/{name}": value for name, value in numbers.items()}
