"""The defence for workers that come and go, as on a server.

Each step is judged among the workers that sent a row, as if the job had no others. So the detector's
majorities are majorities of that step, however many have left. What is known of the absent is kept aside.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gradward._base.errors import GradwardError, QuorumError
from gradward._base.events import Event, Worker
from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.rule import max_tolerance
from gradward._core.guard import readings, state
from gradward._core.guard.engine import Engine
from gradward._core.guard.guard import Guard
from gradward._core.guard.monitor import Monitor
from gradward._core.guard.recorder import Outputs
from gradward._core.guard.roster import can_be_proof, verdict_fields
from gradward._core.guard.settings import Settings
from gradward._core.guard.step import Outcome, Proof, StepInputs, StepMeasurements
from gradward._core.guard.summary import Summary


def _step_data(
    engine: Engine, outcome: Outcome, seats: Sequence[Worker], senders: Collection[Worker]
) -> dict[str, Any]:
    """A step's figures, in the order in which the workers joined."""
    sent = np.array([worker in senders for worker in engine.settings.workers])
    data = engine.step_data(replace(outcome, measured=replace(outcome.measured, present=sent)))
    for name in "distance", "length":
        figures = dict(zip(engine.settings.workers, data[name], strict=True))
        data[name] = [figures.get(worker) for worker in seats]
    return data | {"absent": [worker for worker in seats if worker not in senders]}


class ChangingGuard(Guard):
    """`settings.workers` are those known so far. `gaps` is what this host leaves uncovered."""

    _mode = "server"

    def __init__(
        self,
        settings: Settings,
        parameters: dict[str, int],
        weights: Mapping[str, float],
        outputs: Outputs,
        gaps: list[str],
    ) -> None:
        self._settings, self._parameters, self._weights, self._gaps = settings, parameters, weights, gaps
        engine = Engine(settings, parameters)
        self._view: Engine | None = None  # The latest step's workers. It is ahead of `_engine`.
        self.amend: Callable[[Summary], Summary] = Summary  # Adds what only the host knows.
        self.loss: float | None = None  # The workers' median, at the latest step.
        self.engine, self.monitor = engine, Monitor()
        self.open(outputs, self._mode, gaps)
        self.monitor.close_with(self)
        engine.introduce()
        engine.roster.take_events()

    @property
    def steps(self) -> int:
        return self.engine.steps

    @property
    def stuck(self) -> bool:
        """Whether the loss has been reported as no longer falling."""
        return bool(self.monitor.loss_monitor.loss.plateau.told)

    def tell(self, event: Event) -> None:
        """Safe from any thread."""
        self.monitor.recorder.tell(event)

    def summary(self) -> Summary:
        return self.amend(self.summarise(self._mode, self._gaps))

    def hear_privacy(self, worker: str, claim: object) -> None:
        """What a worker says it has spent, or None if it is not private. Safe beside a running step."""
        self.monitor.budgets.hear(worker, claim)

    def step(  # type: ignore[override]
        self,
        seats: Sequence[str],
        matrix: torch.Tensor,
        slots: Mapping[str, int],
        *,
        retired: Collection[str] = (),
        losses: Mapping[str, float] | None = None,
        rate: float | None = None,
        reference: torch.Tensor | None = None,
        prove: Callable[[Engine, StepMeasurements], Sequence[Proof]] | None = None,
    ) -> torch.Tensor:
        """The update from the rows `slots` of `matrix`, whose row 0 is all zeros.

        `seats` are all workers so far, in a lasting order. The `retired` no longer count among the bad.
        A named worker's row has no weight, but still counts in the majority that the others are judged by.
        """
        # The named keep their places, so that naming never makes room to name a majority.
        barred = set(self.named) - set(retired) if self._settings.action != "watch" else set()
        workers = tuple(worker for worker in seats if worker in slots or worker in barred)
        engine = self._seated(seats, workers)
        step = engine.steps
        rows = replace(Rows.of([matrix]), index=np.array([slots.get(w, 0) for w in workers]), n=len(workers))
        weights = (
            np.array([self._weights.get(worker, 1.0) for worker in workers], float) if self._weights else None
        )
        try:
            self._hear(engine, slots, losses or {}, rate)
            with self.stepping(
                rows, StepInputs(reference=reference, weights=weights), engine=engine
            ) as pending:
                if engine.screen(pending) and prove is not None:
                    engine.apply_proofs(pending, prove(engine, pending.measured))
                outcome = engine.decide(pending)
                if (update := outcome.update) is None:
                    update = rows.average(outcome.weights if weights is None else outcome.weights * weights)
                pending.outcome = outcome = replace(outcome, update=update)
                if self.monitor.recorder.wants_steps:
                    pending.record = _step_data(engine, outcome, seats, slots)
        except GradwardError as error:
            if isinstance(error, QuorumError):  # Or the same sender could spoil every step.
                finite, sent = np.isfinite(rows.norms().value), np.array([w in slots for w in workers])
                measured = StepMeasurements(rows, finite, sent, 0, np.zeros(0), False, np.zeros(0))
                engine.policy(step).note_not_finite(measured, engine.tally, False)
            raise
        finally:
            engine.roster.take_events()
            self.engine.steps = engine.steps = step + 1
            if {verdict.worker for verdict in engine.roster.verdicts.values()} - set(self.named):
                state.carry(engine, self.engine)
            self.engine.tally.totals[[seats.index(worker) for worker in workers]] = engine.tally.totals
        return update

    def observe(self, validation_loss: float) -> None:  # type: ignore[override]
        """Watch the loss on the host's own data."""
        engine = self.engine
        table = readings.table_of(1, None, validation_loss, None, True)
        heard = self.monitor.loss_monitor.hear(table, np.ones(1, bool), engine.roster, engine.steps)
        engine.roster.take_events()
        if heard.metric is not None:
            self.tell(heard.metric)

    def pardon(self, worker: Worker) -> None:
        self._settle()
        super().pardon(worker)

    def state_dict(self, checkpoint: Path | None = None) -> dict[str, Any]:
        """`checkpoint` is where it is about to be saved, which a guard that resumes from it must know."""
        if checkpoint is not None:
            self.monitor.checkpoint_history.note(str(checkpoint), self.steps, written=False)
        if self._view is not None:
            state.carry(self._view, self.engine)
        return super().state_dict()

    def verdicts(self) -> list[dict[str, Any]]:
        roster = self.engine.roster
        return [
            verdict_fields(verdict) | {"proven": at in roster.proven}
            for at, verdict in roster.verdicts.items()
        ]

    def resume(self, saved: Mapping[str, Any] | None, verdicts: Iterable[Mapping[str, Any]]) -> None:  # type: ignore[override]
        """Go on from a saved state, if any. `verdicts` may be newer, and take the place of its own."""
        saved = saved or self.state_dict()
        engine = Engine(replace(self._settings, workers=tuple(saved["workers"])), self._parameters)
        engine.roster.listener = self.engine.roster.listener
        restored = state.restored(engine, saved)
        state.carry(restored.engine, self.engine)
        roster = self.engine.roster
        before, roster.verdicts, roster.proven = set(roster.verdicts), {}, set()
        for fields in map(dict, verdicts):
            position = roster.workers.index(fields["worker"])
            proven = fields.pop("proven")
            verdict = roster.verdicts[position] = state.verdict_of(fields)
            if proven and can_be_proof(verdict):
                roster.proven.add(position)
        for pardoned in before - set(roster.verdicts):
            self.engine.detector.forget(pardoned)
            self.engine.tally.forget(pardoned)
        super().resume(restored._replace(engine=self.engine))

    def _hear(
        self, engine: Engine, slots: Mapping[str, int], losses: Mapping[str, float], rate: float | None
    ) -> None:
        table = np.zeros((engine.n, readings.COLUMNS))
        table[:, readings.LOSS_CHANCE], table[:, readings.RATE] = np.nan, rate or 0
        for line, worker in zip(table, map(str, engine.settings.workers), strict=True):
            if worker in losses:
                line[readings.LOSS], line[readings.LOSS_COUNT] = losses[worker], 1
        self.monitor.hear(
            engine, table, np.array([w in slots for w in engine.settings.workers]), engine.steps
        )
        self.loss = self.monitor.loss

    def _seated(self, seats: Sequence[str], workers: tuple[str, ...]) -> Engine:
        if len(seats) != self.engine.n:
            self._settle()
            self.engine = self._carried(self.engine, tuple(seats))
        if self._view is None or self._view.settings.workers != workers:
            self._settle()
            self._view = self._carried(self.engine, workers)
        view, rule = self._view, self._settings.rule
        tolerance = max_tolerance(rule, view.n) if rule.f is None else rule.f
        # The proven are barred, so however many there have been, they cannot spoil this step.
        view.settings = replace(view.settings, tolerance=max(tolerance, len(view.roster.proven)))
        return view

    def _carried(self, source: Engine, workers: tuple[str, ...]) -> Engine:
        engine = Engine(replace(self._settings, workers=workers), self._parameters)
        state.carry(source, engine)
        return engine

    def _settle(self) -> None:
        if self._view is not None:
            state.carry(self._view, self.engine)
            self._view = None
