"""The defence without a job: the caller brings the rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradward._base.errors import ConfigError, GradwardError
from gradward._base.events import Event, Worker
from gradward._core.aggregation.aggregate import InputRows, checked_reference, read_rows
from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.rule import Rule
from gradward._core.guard.base import BaseGuard, open_sole_recorder
from gradward._core.guard.engine import Engine, Outcome
from gradward._core.guard.measurements import StepInputs
from gradward._core.guard.monitor import Monitor
from gradward._core.guard.outputs import Outputs, PathLike, check_outputs
from gradward._core.guard.readings import table_of
from gradward._core.guard.settings import Action, check_parameters, check_settings
from gradward._evidence.live import OnEvent


@dataclass(frozen=True)
class Step:
    update: Any  # Of the same type, dtype and device as the rows.
    excluded: tuple[Worker, ...]  # Those whose rows had no part in it.
    events: tuple[Event, ...]


class Guard(BaseGuard):
    """Turns each step's rows into one update, and names the workers that keep sending bad ones.

    `workers` is their number, or their names in the order of the rows. `parameters` maps names to
    numbers of columns, in order, so that verdicts can say which are affected. The other keywords are
    those of `protect`. Nothing is guaranteed once half of the workers, or more than `f`, are bad.
    """

    def __init__(
        self,
        workers: int | Iterable[Worker],
        rule: Rule | str = "auto",
        *,
        f: int | None = None,
        action: Action = "exclude",
        iid: bool = True,
        momentum: float = 0.0,
        seed: int | None = None,
        run_dir: PathLike | None = None,
        audit_key: PathLike | None = None,
        heads_dir: PathLike | None = None,
        on_event: OnEvent = None,
        parameters: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        settings = check_settings(workers, rule, f, action, iid, momentum, seed, options)
        engine = Engine(settings, None if parameters is None else check_parameters(parameters))
        super().__init__(engine, _monitor(engine, check_outputs(run_dir, audit_key, heads_dir, on_event)))
        engine.introduce()

    def step(self, rows: Any, *, reference: Any = None) -> Step:
        """Take one row from each worker, as an (n, d) tensor or array. `reference` is for `fltrust`."""
        engine, monitor = self._engine, self._monitor
        given, matrix, trusted = self._take(rows, reference)
        extra_sums, step = monitor.extra_sums(matrix.device) if monitor.tracks else None, engine.steps
        try:
            outcome = engine.step(matrix, StepInputs(trusted, extra_sums=extra_sums))
        except GradwardError as error:
            monitor.note_refusal(error, step)
            raise
        monitor.after_step(engine, outcome)
        update = _update(matrix, outcome)
        if engine.keeps_previous:
            engine.previous = update.clone()
        return Step(
            given.to_input_type(update),
            engine.roster.names(np.flatnonzero(outcome.weights == 0)),
            engine.roster.take_events(),
        )

    def observe(
        self,
        loss: Any = None,
        metric: Any = None,
        *,
        chance: float | None = None,
        lower_is_better: bool = False,
    ) -> None:
        """Watch a training loss or a validation metric: one number, or one for each worker.

        `chance` is what guessing would score. Alarms are among the next step's events.
        """
        engine = self._engine
        table = table_of(engine.n, loss, metric, chance, lower_is_better)
        self._monitor.hear(engine, table, np.ones(engine.n, dtype=bool), engine.steps)

    def _rehearse(self, rows: torch.Tensor, *, reference: Any = None) -> torch.Tensor:
        _, matrix, trusted = self._take(rows, reference)
        return _update(matrix, self._engine.rehearse(matrix, StepInputs(trusted)))

    def _take(self, rows: Any, reference: Any) -> tuple[InputRows, Rows, torch.Tensor | None]:
        engine, given = self._engine, read_rows(rows)
        n, width = given.matrix.shape
        if n != engine.n or engine.width not in (None, width):
            raise ConfigError(
                f"This guard takes rows of shape ({engine.n}, {engine.width or 'd'}), one a worker and "
                f"equally wide at every step, not ({n}, {width})."
            )
        trusted = checked_reference(engine.settings.rule, reference, given.matrix)
        return given, Rows.of([given.matrix]).select(given.order), trusted


def _monitor(engine: Engine, outputs: Outputs) -> Monitor:
    return Monitor(open_sole_recorder(engine, outputs, "local", []), True) if outputs else Monitor()


def _update(rows: Rows, outcome: Outcome) -> torch.Tensor:
    return rows.average(np.ones(rows.n)) if outcome.update is None else outcome.update
