"""What the guards of DDP and FSDP2 jobs have in common."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from gradward._base.errors import ConfigError, GradwardError
from gradward._base.events import Event
from gradward._base.text import listed
from gradward._core.aggregation.rows import Rows
from gradward._core.guard import readings
from gradward._core.guard.base import BaseGuard
from gradward._core.guard.budgets import Budgets
from gradward._core.guard.engine import Engine, Outcome
from gradward._core.guard.loss_monitor import metric_event
from gradward._core.guard.measurements import Proof, StepInputs, StepMeasurements
from gradward._core.guard.monitor import Monitor
from gradward._core.guard.readings import Readings
from gradward._core.guard.settings import Settings
from gradward._core.guard.summary import Summary, summarise
from gradward._core.privacy import PrivacyAccount
from gradward._distributed.backward_graph import BackwardGraph
from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import Handshake
from gradward._distributed.liveness.monitor import Liveness
from gradward._distributed.metadata import MetadataQueue
from gradward._distributed.optimizer_hooks import Gate, OptimizerStepHooks, held, innermost
from gradward._distributed.preflight import foreign_problems, optimizer_problems, refusal
from gradward._distributed.replicas.rollback import Rollback
from gradward._distributed.usage import Usage

# By each protected parameter's id. A weak reference to the parameter itself would break `module.to()`.
_GUARDS: "weakref.WeakValueDictionary[int, JobGuard]" = weakref.WeakValueDictionary()
_LONGEST_ACCUMULATION = 512
GAPS = (
    "A rank that alters gradward's code or messages, and anyone on the job's network.",
    "Collectives of the script's own, such as a reduced loss.",
)


@dataclass(frozen=True)
class Job:
    module: nn.Module  # Not DDP's wrapper: its reducer holds the guard where no collector can see.
    parameters: dict[str, torch.Tensor]  # In the order of a row.
    optimizers: Sequence[Optimizer]
    handshake: Handshake
    mode: str
    monitor: Monitor
    snapshots: tuple[int, int] | None  # How many are kept for a rollback, and the steps between them.
    account: PrivacyAccount | None = None  # If the model is private.


class JobGuard(BaseGuard):
    """What `protect` returns. Workers are ranks. By itself this class only counts the optimizer's steps."""

    _topology, _mode = "none", "collective"

    def __init__(self, engine: Engine, job: Job, gate: Gate = "count") -> None:
        super().__init__(engine, job.monitor)
        self._job = job
        for parameter in job.parameters.values():
            # A model that is wrapped anew no longer passes through its earlier guard.
            if (earlier := _GUARDS.get(id(parameter))) is not None and earlier is not self:
                earlier._retire()
            _GUARDS[id(parameter)] = self
        parameters = list(job.parameters.values())
        self._turnstile = OptimizerStepHooks(
            job.optimizers, parameters, gate, self._on_step, self._on_stepped
        )

    def __reduce__(self) -> NoReturn:
        raise ConfigError("A job's guard cannot be copied or pickled. Save guard.state_dict() instead.")

    def summary(self) -> Summary:
        """Whether the job is protected, and what is not covered: a dict that prints as text."""
        engine, turnstile = self._engine, self._turnstile
        self._note_own_spending()
        protecting = engine.n >= 3 and engine.settings.action != "watch"
        return summarise(
            engine,
            self._monitor.recorder,
            "off" if self._job.mode == "off" else self._mode,
            self._gaps(),
            topology=self._topology,
            optimizer_steps=turnstile.steps,
            protected_steps=turnstile.guarded_steps * protecting,
            **self._monitor.budgets.summary(),
        )

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "owed": self._turnstile.scale.owed}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        owed = state_dict.get("owed")
        self._turnstile.scale.owed = max(owed, 0) if isinstance(owed, int) else 0

    def observe(
        self,
        loss: Any = None,
        metric: Any = None,
        *,
        chance: float | None = None,
        lower_is_better: bool = False,
    ) -> None:
        """Watch this rank's training loss, or a validation metric. `chance` is what guessing would score.

        It waits for no other rank and no device. The median over the ranks is judged at the next step.
        """
        line = Readings()
        self._read(line, loss, metric, chance, lower_is_better)
        if self._engine.n == 1 and self._job.mode != "off":
            table = readings.as_floats(line.take())[None]
            self._monitor.hear(self._engine, table, np.ones(1, dtype=bool), self._turnstile.steps)

    def close(self) -> None:
        self._note_own_spending()
        super().close()

    def _read(self, line: Readings, loss: Any, metric: Any, chance: Any, lower_is_better: Any) -> None:
        line.add(loss, metric, chance, lower_is_better)
        if loss is not None and self._job.account is not None:
            line.drop_loss()
            self._job.account.withhold_loss()

    def _note_own_spending(self) -> None:
        """For a guard that gets no gradients, and so hears from no other rank."""
        if self._job.account is not None:
            mine = self._engine.settings.workers[self._engine.shard]
            self._monitor.budgets = Budgets()
            self._monitor.budgets.hear(mine, self._job.account.claim())

    def vouch(self, state_dict: Mapping[str, Any] | None = None) -> str:
        """Make the replicas agree, and return the SHA-256 of the weights that the majority holds.

        Call it on every rank at once, just before saving. Any rank may pass a model's `state_dict`, such as
        one read back from the file. If that is not what the majority holds, all raise `ArtefactError`.
        A guard that is off, or has no process group, returns an empty string.
        """
        return ""

    def _gaps(self) -> list[str]:
        return []

    def _on_step(self, optimizer: Optimizer, guarded: bool) -> None:
        """Called before each step that has gradients."""

    def _on_stepped(self) -> None:
        """Called after it."""

    def _take_on(self, optimizers: Sequence[Optimizer]) -> None:
        """For a trainer that replaces its optimizers while the model stays wrapped."""
        module = self._job.module
        if problems := foreign_problems(module, optimizers) or [*optimizer_problems(module, optimizers)]:
            raise refusal(problems)
        self._turnstile.stand_before(optimizers)

    def _retire(self) -> None:
        self._turnstile.remove()


class ActiveGuard(JobGuard):
    """A guard that gets the job's gradients."""

    _usual_gaps: tuple[str, ...] = GAPS
    _usage_kind, _mail_kind = Usage, MetadataQueue
    _one_mix = False  # Whether all columns must have the same weights.
    _counts_passes = False  # Whether each synchronised backward pass is a step of its own.
    _prove: Callable[[StepMeasurements], Sequence[Proof]] | None = None

    def __init__(self, engine: Engine, job: Job, exchange: Exchange) -> None:
        super().__init__(engine, job, "report" if engine.settings.action == "watch" else "refuse")
        self._exchange = exchange
        self._liveness = Liveness(exchange, job.handshake, job.monitor.recorder.tell)
        self._usage = self._usage_kind(job.module, job.parameters, exchange)
        self._readings, self._mail = Readings(), self._mail_kind()
        optimizers = self._turnstile.optimizers
        self._rollback = None if job.snapshots is None else Rollback(job.module, optimizers, *job.snapshots)
        self._carried: tuple[torch.Tensor, weakref.ref[torch.Tensor]] | None = None
        self._graph = BackwardGraph(job.module)
        self._collective: str | None = None  # The first that was found in the backward pass.
        if engine.n >= 3 and (found := self._graph.in_modules()):
            self._tell_of_collective(found)

    def summary(self) -> Summary:
        summary = super().summary()
        return Summary(summary, tolerance=0, tolerance_left=0) if self._collective else summary

    def observe(
        self,
        loss: Any = None,
        metric: Any = None,
        *,
        chance: float | None = None,
        lower_is_better: bool = False,
    ) -> None:
        self._read(self._readings, loss, metric, chance, lower_is_better)

    def _note_own_spending(self) -> None:
        """Each step brings every rank's."""

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._readings.take()
        self._turnstile.unused_updates = 0
        if self._rollback is not None:
            self._rollback.forget()

    def close(self) -> None:
        line = readings.as_floats(self._readings.take())
        if line[readings.METRIC_SIGN]:  # No step is left to carry it, so it stays this rank's word.
            last = metric_event(line[None], self._engine.n, self._engine.steps)
            self._monitor.recorder.tell(last, shared=False)
        super().close()

    def _share_file(self, kind: str, step: int, data: dict[str, Any]) -> None:
        self._hear_of_file(kind, step, data, self._engine.roster.names([self._exchange.rank]))
        self._mail.post([kind, step, data])

    def _wraps(self, model: object) -> bool:
        return model is self._job.module

    def _look_for_collectives(self) -> None:
        """Called from hooks in the backward pass."""
        if self._engine.n >= 3 and (found := self._graph.measured()):
            self._turnstile.mixed = True
            self._tell_of_collective(found)

    def _tell_of_collective(self, name: str) -> None:
        if self._collective is None:
            self._collective = name
            message = (
                f"THE JOB IS NOT PROTECTED while its backward pass has a collective ({name}). That carries "
                "each rank's loss into every rank's gradient, so one bad rank can spoil them all. To be "
                "protected, gather without gradients, and use plain BatchNorm in place of SyncBatchNorm."
            )
            event = Event("backward_collective", self._engine.steps, message, data={"function": name})
            self._monitor.recorder.tell(event, shared=False)

    def _note_gradients_so_far(self) -> None:
        """Before a backward pass. One parameter's gradient shows whether the script clears them meanwhile."""
        parameters = self._job.parameters.values() if self._turnstile.awaits_step else ()
        self._carried = next(((p, weakref.ref(p.grad)) for p in parameters if p.grad is not None), None)

    def _is_accumulating(self) -> bool:
        """Whether this backward pass adds to the gradients of an earlier one."""
        turnstile = self._turnstile
        if self._carried is None or self._counts_passes or not turnstile.awaits_step:
            return False
        parameter, gradient = self._carried
        kept = parameter.grad is not None and parameter.grad is gradient()
        # So many passes mean an optimizer that the guard does not know, and verdicts must still come.
        return kept and turnstile.unused_updates < _LONGEST_ACCUMULATION

    def _judge(self, rows: Rows, absent: bool = False, sketched: bool = False) -> Outcome:
        engine, turnstile = self._engine, self._turnstile
        self._usage.count_lookups()
        find_scale = functools.partial(turnstile.scale.look_again, self._exchange)
        extra_sums, step = self._extra_sums(rows.device), engine.steps
        known = absent, turnstile.scale.value, find_scale, self._usage.survey, sketched, extra_sums
        same_step = not absent and self._is_accumulating()
        inputs = StepInputs(None, *known, one_mix=self._one_mix, prove=self._prove, same_step=same_step)
        try:
            outcome = engine.step(rows, inputs)
            self._follow(outcome, engine.steps - 1, absent, sketched)
        except GradwardError as error:
            self._monitor.note_refusal(error, step - same_step)
            raise
        finally:
            self._liveness.step = engine.steps
            self._usage.reached.clear()
            engine.roster.take_events()  # They have been logged.
        turnstile.note_update(outcome.skip)
        if absent:
            turnstile.unused_updates = 0
        elif turnstile.unused_updates > _LONGEST_ACCUMULATION:
            engine.roster.notice("no_optimizer", engine.steps, count=_LONGEST_ACCUMULATION)
        if engine.settings.action != "watch":
            turnstile.scale.owed = max(turnstile.scale.owed, outcome.refund)
        return outcome

    def _extra_sums(self, device: torch.device) -> torch.Tensor:
        line = self._readings.take()
        groups = (group for optimizer in self._turnstile.optimizers for group in optimizer.param_groups)
        rate = next((group.get("lr") for group in groups), None)
        line[readings.RATE] = rate.reshape(()) if isinstance(rate, torch.Tensor) else float(rate or 0)
        line[readings.MAIL] = self._mail.pack()
        if self._job.account is not None:
            line[readings.EPSILON] = self._job.account.epsilon
        return self._monitor.extra_sums(device, self._exchange.rank, self._exchange.size, line)

    def _follow(self, outcome: Outcome, step: int, absent: bool, sketched: bool) -> None:
        engine, monitor = self._engine, self._monitor
        table = monitor.table(outcome)
        for rank, (kind, noted_at, data) in self._mail.deliver(self._exchange, table[:, readings.MAIL]):
            self._hear_of_file(kind, noted_at, data, engine.roster.names([rank]))
        if self._job.account is not None:
            spent = table[:, readings.EPSILON].tolist()
            monitor.budgets.update(dict(zip(engine.settings.workers, spent, strict=True)))
        monitor.hear(engine, table, outcome.present, step)
        monitor.after_step(engine, outcome, sketched)
        if self._rollback is not None:
            self._rollback.plan(engine, monitor, outcome, absent)

    def _gaps(self) -> list[str]:
        gaps = list(self._usual_gaps)
        names = {id(parameter): name for name, parameter in self._job.module.named_parameters()}
        loose = [
            repr(names.get(id(parameter), f"a tensor of shape {tuple(parameter.shape)}"))
            for optimizer in self._turnstile.optimizers
            for parameter in held(optimizer)
            if parameter.requires_grad and id(parameter) not in _GUARDS
        ]
        if loose:
            gaps.insert(
                0, f"Parameters that are trained, but that no protected model reduces: {listed(loose)}."
            )
        if any(type(each).__name__ == "ZeroRedundancyOptimizer" for each in self._turnstile.optimizers):
            gaps.insert(0, "ZeroRedundancyOptimizer: each rank updates some weights for all.")
        if self._collective:
            gaps.insert(
                0,
                f"Every step with a collective in its backward pass ({self._collective}): it carries one "
                "rank's loss into all gradients.",
            )
        return gaps

    def _on_step(self, optimizer: Optimizer, guarded: bool) -> None:
        engine = self._engine
        if not guarded:
            engine.roster.notice("bypassed", engine.steps)
        if count := sum(p.grad is not None and id(p) not in _GUARDS for p in held(optimizer)):
            engine.roster.notice("uncovered", engine.steps, count=count)
        if self._rollback is not None:
            self._rollback.before_update()

    def _on_stepped(self) -> None:
        if self._rollback is not None:
            self._rollback.after_update(self._engine)

    def _retire(self) -> None:
        super()._retire()
        self._usage.remove()


def close_guards_of(parameters: Iterable[torch.Tensor]) -> None:
    """A model that is wrapped anew gets a new guard, which may want the same log."""
    for guard in {guard for each in parameters if (guard := _GUARDS.get(id(each))) is not None}:
        guard.close()


def guard_to_extend(
    model: object,
    optimizers: Sequence[Optimizer],
    settings: Settings,
    run_dir: Path | None,
    snapshots: tuple[int, int] | None,
    verify: bool,
) -> ActiveGuard | None:
    """The model's guard, now also before `optimizers`, if they are new to it and all else is the same."""
    guards = (_GUARDS.get(id(each)) for each in model.parameters()) if isinstance(model, nn.Module) else ()
    guard = next((each for each in guards if isinstance(each, ActiveGuard)), None)
    if guard is None or not guard._wraps(model) or guard._engine.asked != settings.describe():
        return None
    if (guard._monitor.recorder.run_dir, guard._job.snapshots) != (run_dir, snapshots):
        return None
    if (guard._mode == "verified") != verify:
        return None
    earlier = guard._turnstile.optimizers
    if [*optimizer_problems(model, optimizers)] or any(innermost(each) in earlier for each in optimizers):
        return None
    taken = {id(parameter) for each in optimizers for parameter in held(innermost(each))}
    guard._take_on([*(each for each in earlier if taken.isdisjoint(map(id, held(each)))), *optimizers])
    return guard
