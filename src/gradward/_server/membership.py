"""Runs a guard over workers that come and go, as on a server or behind a Flower strategy."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gradward._base.errors import QuorumError
from gradward._base.events import Event, Verdict, Worker
from gradward._core import (
    BATCH_FIELDS,
    LOSS,
    LOSS_CHANCE,
    LOSS_COUNT,
    RATE,
    READING_COLUMNS,
    SOURCE,
    Engine,
    Guard,
    Moments,
    Outputs,
    PendingStep,
    Rows,
    Source,
    StepInputs,
    StepMeasurements,
    Summary,
    can_be_proof,
    copy_evidence,
    max_tolerance,
    readings_table,
    restore_state,
    verdict_fields,
    verdict_of,
)


class Membership:
    """Holds a `Guard`, and gives it an engine for just those workers that take part in each step.

    So the detector's majorities are majorities of that step, however many workers have left. The guard's own
    engine has every worker that has ever joined, and keeps what is known of the absent.
    """

    def __init__(self, engine: Engine, outputs: Outputs, mode: str, gaps: Sequence[str]) -> None:
        """`engine` has the workers known so far. `gaps` is what the host leaves uncovered."""
        self.settings, self._mode, self._gaps = engine.settings, mode, gaps
        self.guard = Guard.around(engine)
        self.loss: float | None = None  # The workers' median, at the latest step.
        self._view: Engine | None = None  # For the latest step's workers. It is ahead of the guard's own.
        self.guard.open(outputs, mode, gaps)
        engine.warn_if_unprotected()
        engine.roster.take_events()

    @property
    def steps(self) -> int:
        return self.guard.engine.steps

    @property
    def named(self) -> dict[Worker, Verdict]:
        return self.guard.named

    @property
    def proven(self) -> set[str]:
        """The named workers against which there is proof."""
        roster = self.guard.engine.roster
        return set(map(str, roster.names(roster.proven)))

    @property
    def stuck(self) -> bool:
        """Whether the loss has been reported as no longer falling."""
        return bool(self.guard.monitor.loss_monitor.loss.plateau.told)

    def emit(self, event: Event) -> None:
        """Record an event. Safe from any thread."""
        self.guard.monitor.recorder.emit(event)

    def summary(self) -> Summary:
        return self.guard.summarise(self._mode, self._gaps)

    def admit(self, joined: Sequence[str]) -> Engine:
        """The guard's own engine, extended to `joined`: all workers so far, in a lasting order."""
        if len(joined) != self.guard.engine.n:
            self._drop_view()
            self.guard.engine = self._engine_for(joined)
        return self.guard.engine

    @contextlib.contextmanager
    def stepping(
        self,
        joined: Sequence[str],
        matrix: torch.Tensor,
        slots: Mapping[str, int],
        *,
        retired: Collection[str],
        losses: Mapping[str, float],
        rate: float | None = None,
        reference: torch.Tensor | None = None,
        weights: Mapping[str, float] | None = None,
        moments: Sequence[Moments] | None = None,
        source: Source = Source.UNKNOWN,
    ) -> Iterator[tuple[Engine, PendingStep]]:
        """`Guard.stepping` on the rows `slots` of `matrix`, whose row 0 is all zeros.

        Named workers keep their places unless they are `retired`, so that naming never makes room to name
        a majority. Their gradients have no weight, but count in the majority that the others are judged by.
        """
        barred = set(self.named) - set(retired) if self.settings.action != "watch" else set()
        workers = tuple(worker for worker in joined if worker in slots or worker in barred)
        own, view = self.admit(joined), self._view_of(workers)
        rows = select_rows(matrix, [slots.get(worker, 0) for worker in workers])
        shares = np.array([weights.get(worker, 1.0) for worker in workers], float) if weights else None
        batches = torch.zeros((view.n, BATCH_FIELDS), dtype=torch.float64, device=rows.device)
        batches[:, SOURCE] = source
        inputs = StepInputs(reference=reference, weights=shares, batches=batches, moments=moments)
        number, sent = view.steps, np.array([worker in slots for worker in workers])
        try:
            self.hear_losses(view, slots, losses, rate)
            with self.guard.stepping(rows, inputs, engine=view) as step:
                yield view, step
                if (outcome := view.decide(step)).update is None:
                    mean = rows.average(outcome.weights if shares is None else outcome.weights * shares)
                    step.outcome = outcome = replace(outcome, update=mean)
                if self.guard.monitor.recorder.wants_steps:
                    figures = view.step_data(
                        replace(outcome, measured=replace(outcome.measured, present=sent))
                    )
                    step.record = by_worker(figures, joined, {name: at for at, name in enumerate(workers)})
                    step.record["absent"] = [worker for worker in joined if worker not in slots]
        except QuorumError:  # Its senders are still counted, or the same one could void every step.
            finite = np.isfinite(rows.norms().value)
            measured = StepMeasurements(rows=rows, finite=finite, present=sent)
            view.policy(number).note_not_finite(measured, view.tally, False)
            raise
        finally:
            view.roster.take_events()
            own.steps = view.steps = number + 1
            if not view.verdicts().items() <= self.named.items():
                copy_evidence(view, own)
            own.tally.totals[[joined.index(worker) for worker in workers]] = view.tally.totals

    def skip_step(self) -> None:
        """Count a step in which no gradients are compared."""
        self._drop_view()
        self.guard.engine.steps += 1
        self.loss = None

    def hear_losses(
        self, engine: Engine, senders: Collection[str], losses: Mapping[str, float], rate: float | None
    ) -> None:
        """Take in the training losses of `engine`'s workers, and the learning rate."""
        workers, table = (
            list(map(str, engine.settings.workers)),
            np.zeros((engine.n, READING_COLUMNS)),
        )
        table[:, LOSS_CHANCE], table[:, RATE] = np.nan, rate or 0
        for line, worker in zip(table, workers, strict=True):
            if worker in losses:
                line[LOSS], line[LOSS_COUNT] = losses[worker], 1
        self.guard.monitor.observe(
            engine, table, np.array([name in senders for name in workers]), engine.steps
        )
        self.loss = self.guard.monitor.loss

    def hear_validation(self, loss: float) -> None:
        """Watch the loss on the host's own data."""
        roster, table = self.guard.engine.roster, readings_table(1, None, loss, None, True)
        medians = self.guard.monitor.loss_monitor.observe(table, np.ones(1, bool), roster, self.steps)
        roster.take_events()
        if medians.metric is not None:
            self.emit(medians.metric)

    def hear_privacy(self, worker: str, claim: object) -> None:
        """What a worker says it has spent, or None if it is not private. Safe beside a running step."""
        self.guard.monitor.budgets.record(worker, claim)

    def pardon(self, worker: str) -> None:
        self._drop_view()
        self.guard.pardon(worker)

    def state_dict(self, checkpoint: Path | None = None) -> dict[str, Any]:
        """`checkpoint` is where it is about to be saved, which a guard that resumes from it must know."""
        if checkpoint is not None:
            self.guard.monitor.checkpoint_history.note(str(checkpoint), self.steps, written=False)
        if self._view is not None:
            copy_evidence(self._view, self.guard.engine)
        return self.guard.state_dict()

    def resume(self, saved: Mapping[str, Any] | None, verdicts: Iterable[Mapping[str, Any]]) -> None:
        """Go on from a saved state, if any. `verdicts` may be newer, and take the place of its own."""
        saved, own = saved or self.state_dict(), self.guard.engine
        engine = Engine(replace(self.settings, workers=tuple(saved["workers"])), own.parameters)
        engine.roster.listener = own.roster.listener
        restored, roster = restore_state(engine, saved), own.roster
        copy_evidence(restored.engine, own)
        before, roster.verdicts, roster.proven = set(roster.verdicts), {}, set()
        for fields in map(dict, verdicts):
            position = roster.workers.index(fields["worker"])
            proven = fields.pop("proven")
            verdict = roster.verdicts[position] = verdict_of(fields)
            if proven and can_be_proof(verdict):
                roster.proven.add(position)
        for pardoned in before - set(roster.verdicts):
            own.detector.forget(pardoned)
            own.tally.forget(pardoned)
        self.guard.resume(restored._replace(engine=own))

    def _view_of(self, workers: tuple[str, ...]) -> Engine:
        if self._view is None or self._view.settings.workers != workers:
            self._drop_view()
            self._view = self._engine_for(workers)
            # An absence does not end a period of suspicion, or a verdict would date the attack too late.
            standing = self._view.detector.standing
            np.maximum(standing.until, (self.steps + 1) * standing.left_out, out=standing.until)
        view, rule = self._view, self.settings.rule
        tolerance = max_tolerance(rule, view.n) if rule.f is None else rule.f
        # The proven are barred, so however many there have been, they cannot void this step.
        view.settings = replace(view.settings, tolerance=max(tolerance, len(view.roster.proven)))
        return view

    def _engine_for(self, workers: Sequence[str]) -> Engine:
        own = self.guard.engine
        engine = type(own)(replace(self.settings, workers=tuple(workers)), own.parameters)
        copy_evidence(own, engine)
        return engine

    def _drop_view(self) -> None:
        if self._view is not None:
            copy_evidence(self._view, own := self.guard.engine)
            own.detector.trials.close(own.named, own.steps)  # Those of workers that have left, too.
            self._view = None


def select_rows(matrix: torch.Tensor, slots: Sequence[int]) -> Rows:
    """Those rows of `matrix`, without a copy. A slot may repeat."""
    return replace(Rows.of([matrix]), index=np.array(slots), n=len(slots))


def by_worker(figures: dict[str, Any], joined: Sequence[str], places: Mapping[str, int]) -> dict[str, Any]:
    """A step's figures in the order in which the workers joined. `places` has each one's index in them."""
    return figures | {
        key: [figures[key][places[name]] if name in places else None for name in joined]
        for key in ("distance", "length")
    }


def saved_verdicts(engine: Engine) -> list[dict[str, Any]]:
    """The verdicts as plain values, which `Membership.resume` takes."""
    roster = engine.roster
    return [verdict_fields(each) | {"proven": at in roster.proven} for at, each in roster.verdicts.items()]
