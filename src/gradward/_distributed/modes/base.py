"""What all modes share, and the mode of a job that is not protected."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from torch.optim import Optimizer

from gradward._base.errors import ConfigError, GradwardError
from gradward._base.events import Event, Worker, announce
from gradward._core import (
    NOTICES,
    Budgets,
    Engine,
    Guard,
    PathLike,
    Readings,
    Summary,
    as_floats,
    for_any_model,
    token_count,
)
from gradward._distributed.drain import check_drain
from gradward._distributed.hooks import OnBypass, OptimizerStepHooks
from gradward._distributed.job import Job
from gradward._distributed.reducer import Reducer
from gradward._distributed.refusals import conflicts, framework_problems, optimizer_problems, refusal
from gradward._evidence import WriterIdentity, log_name

OWN_COLLECTIVES = "Collectives of the script's own, such as a reduced loss."
UNREAD_OPTIMIZER = "Values too small to show in a gradient, on weights where Adam amplifies them."
NO_SAVED_STATE = Event(
    "no_saved_state", 0, "The checkpoint has no state of the guard, so no verdict comes back from it."
)
USUAL_GAPS = (
    "A rank that alters gradward's code or messages, and anyone on the job's network.",
    OWN_COLLECTIVES,
)


class JobMode:
    """Opens a job's guard, and answers for it. A mode in which the ranks step together adds a `reducer`.

    By itself this class sees no gradient, and only counts the optimizer's steps. That is the mode under
    GRADWARD_MODE=off, and in a process that trains alone.
    """

    name = "collective"  # The summary's `mode`.
    usual_gaps: tuple[str, ...] = ()  # What the mode never covers.
    reduces = False  # Whether a step on gradients that bypassed it is an error.
    reducer: Reducer | None = None
    in_trainer = False  # If so, the trainer saves and loads the guard's state.
    path = "none"  # The summary's: how the gradients are reduced.

    def __init__(self, job: Job, engine: Engine | None = None, topology: str | None = None) -> None:
        self.job, self.guard = job, Guard.around(engine or job.plain_engine())
        self.topology = topology or (job.model.stack if self.reduces else "none")
        self._shown_as = "off" if job.switch == "off" else self.name
        check_drain(job)
        self.open_outputs()
        self.guard.monitor.budgets = job.budgets or Budgets()
        self._announce()
        watching = self.engine.settings.action == "watch"
        on_bypass: OnBypass = "count" if not self.reduces else "report" if watching else "refuse"
        parameters = job.model.parameters.values()
        self.hooks = OptimizerStepHooks(job.optimizers, parameters, job.options.scaler, on_bypass)

    def __repr__(self) -> str:
        return repr(self.guard)

    def __reduce__(self) -> NoReturn:
        raise ConfigError("A job's guard cannot be copied or pickled. Save guard.state_dict() instead.")

    @property
    def engine(self) -> Engine:
        """Loading a state replaces it, so hold on to the guard instead."""
        return self.guard.engine

    def open_outputs(self) -> None:
        """If a log or a listener cannot be opened on some rank, all raise."""
        job, handshake, problem = self.job, self.job.handshake, ""
        if not handshake.tracked:
            return
        chosen, outputs = handshake.log_writers(), job.checked.outputs
        rank = handshake.rank_info(job.rank, job.rank in chosen, outputs)
        writers = [WriterIdentity(log_name(handshake.workers[each]), handshake.keys[each]) for each in chosen]
        try:
            self.guard.open(outputs, self._shown_as, self.usual_gaps, rank, writers, topology=self.topology)
        except GradwardError as error:
            problem = str(error)
        if job.switch == "off":  # It must work on any job, so a log that fails is only a warning.
            self.guard.monitor.tracks = False
            if problem:
                announce(Event("log_failed", 0, problem))
            return
        try:
            handshake.raise_first(job.exchange, problem)
        except ConfigError:
            self.guard.monitor.recorder.close()
            raise

    def gaps(self) -> list[str]:
        """What is not covered, the most urgent first."""
        if self.reducer is None:
            return list(self.usual_gaps)
        return [*self.job.model.gaps, *self.reducer.gaps(), *self.usual_gaps]

    def summary(self) -> Summary:
        engine, hooks = self.engine, self.hooks
        if self.reducer is None and self.job.account is not None:  # No step brings the other ranks' epsilon.
            budgets = self.guard.monitor.budgets = Budgets()
            budgets.record(engine.settings.workers[engine.shard], self.job.account.claim())
        protecting = engine.n >= 3 and engine.settings.action != "watch"
        summary = self.guard.summarise(
            self._shown_as,
            self.gaps(),
            topology=self.topology,
            path=self.path,
            optimizer_steps=hooks.steps,
            protected_steps=hooks.guarded_steps * protecting,
        )
        if self.reducer is not None and self.reducer.collective:
            summary.update(tolerance=0, tolerance_left=0)
        return summary

    def observe(self, loss: Any, metric: Any, chance: Any, lower_is_better: Any) -> None:
        readings = Readings() if self.reducer is None else self.reducer.readings
        readings.add(loss, metric, chance, lower_is_better)
        if loss is not None and self.job.account is not None:
            readings.drop_loss()
            self.job.account.withhold_loss()
        if self.reducer is None and self.engine.n == 1 and self.job.switch != "off":
            table = as_floats(readings.take())[None]
            self.guard.monitor.observe(self.engine, table, np.ones(1, dtype=bool), self.hooks.steps)

    def note_tokens(self, tokens: Any) -> None:
        count = token_count(tokens)
        if self.reducer is not None:
            self.reducer.batches.add_tokens(count)

    def pardon(self, worker: Worker) -> None:
        self.guard.pardon(worker)

    def note_file(self, kind: str, path: PathLike) -> None:
        if self.reducer is None:
            self.guard.note_file(kind, path)
        else:
            self.reducer.share_file(
                kind, self.guard.note_file(kind, path, self.engine.roster.names([self.job.worker]))
            )

    def vouch(self, state_dict: Mapping[str, Any] | None) -> str:
        return ""

    def state_dict(self) -> dict[str, Any]:
        return {**self.guard.state_dict(), "owed": self.hooks.scale.owed}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.guard.load_state_dict(
            for_any_model(state_dict) if self._is_split_otherwise(state_dict) else state_dict
        )
        owed = state_dict.get("owed")
        self.hooks.scale.owed = max(owed, 0) if isinstance(owed, int) else 0
        if self.reducer is not None:
            self.reducer.restart()

    def close(self) -> None:
        if self.reducer is not None:
            self.reducer.record_last_metric()
        self.guard.end(self.summary())

    def check_join(self) -> None:
        """Raises if this mode cannot take ranks that run out of data."""
        if problems := conflicts(self.job.features, {"join": "Join"}):
            raise refusal(problems)

    def use_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """For a script or a trainer that replaces its optimizers while the model stays wrapped."""
        module = self.job.model.module
        if problems := framework_problems(module, optimizers) or [*optimizer_problems(module, optimizers)]:
            raise refusal(problems)
        self.hooks.attach(optimizers)

    def remove_hooks(self) -> None:
        self.hooks.remove()

    def _is_split_otherwise(self, state: Any) -> bool:
        """A tensor counts once for each slice or stage that has a copy, so the width goes with the mesh."""
        match state:
            case {"width": int(width), "workers": [*workers]} if width != self.engine.width:
                had_slices = workers != list(range(len(workers)))
                return self.job.replica is not None or self.job.model.flat or had_slices
        return False

    def _announce(self) -> None:
        engine, switch = self.engine, self.job.switch
        if switch != "on":
            engine.roster.emit_once("switched", engine.steps, mode=switch)
            if self.job.rank == 0:  # Many jobs silence their libraries' logs, and this must not be missed.
                line, message = "!" * 79, NOTICES["switched"].format(mode=switch)
                print(f"{line}\ngradward: {message}\n{line}", file=sys.stderr, flush=True)
        if switch != "off":
            engine.warn_if_unprotected()
