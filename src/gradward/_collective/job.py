"""What the guards of DDP and FSDP2 jobs have in common."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from gradward._aggregation.aggregate import listed
from gradward._aggregation.rows import Rows
from gradward._collective.exchange import Exchange
from gradward._collective.liveness import Liveness
from gradward._collective.meeting import Meeting
from gradward._collective.optimizers import Gate, Turnstile, held, innermost
from gradward._collective.preflight import foreign_problems, optimizer_problems, refusal
from gradward._collective.usage import Usage
from gradward._errors import ConfigError
from gradward._guard.base import BaseGuard
from gradward._guard.engine import Engine, Outcome
from gradward._guard.look import Situation
from gradward._guard.settings import Settings
from gradward._guard.summary import Summary, summarise

# By each protected parameter's id. A weak reference to the parameter itself would break `module.to()`.
_GUARDS: "weakref.WeakValueDictionary[int, JobGuard]" = weakref.WeakValueDictionary()
_LONGEST_ACCUMULATION = 512


@dataclass(frozen=True)
class Job:
    module: nn.Module  # Not DDP's wrapper: its reducer holds the guard where no collector can see.
    parameters: dict[str, torch.Tensor]  # In the order of a row.
    optimizers: Sequence[Optimizer]
    meeting: Meeting
    mode: str


class JobGuard(BaseGuard):
    """What `protect` returns. Workers are ranks. By itself this class only counts the optimizer's steps."""

    _topology = "none"

    def __init__(self, engine: Engine, job: Job, gate: Gate = "count") -> None:
        super().__init__(engine)
        self._job = job
        for parameter in job.parameters.values():
            # A model that is wrapped anew no longer passes through its earlier guard.
            if (earlier := _GUARDS.get(id(parameter))) is not None and earlier is not self:
                earlier._retire()
            _GUARDS[id(parameter)] = self
        self._turnstile = Turnstile(job.optimizers, list(job.parameters.values()), gate, self._on_step)

    def __reduce__(self) -> NoReturn:
        raise ConfigError("A job's guard cannot be copied or pickled. Save guard.state_dict() instead.")

    def summary(self) -> Summary:
        """Whether the job is protected, and what is not covered: a dict that prints as text."""
        engine, turnstile = self._engine, self._turnstile
        protecting = engine.n >= 3 and engine.settings.action != "watch"
        return summarise(
            engine,
            "off" if self._job.mode == "off" else "collective",
            self._gaps(),
            topology=self._topology,
            optimizer_steps=turnstile.steps,
            protected_steps=turnstile.guarded_steps * protecting,
        )

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "owed": self._turnstile.scale.owed}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        owed = state_dict.get("owed")
        self._turnstile.scale.owed = max(owed, 0) if isinstance(owed, int) else 0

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

    def __init__(self, engine: Engine, job: Job, exchange: Exchange) -> None:
        super().__init__(engine, job, "report" if engine.settings.action == "watch" else "refuse")
        self._exchange = exchange
        self._liveness = Liveness(exchange, job.meeting)
        self._usage = Usage(job.module, job.parameters, exchange)

    def _wraps(self, model: object) -> bool:
        return model is self._job.module

    def _judge(self, rows: Rows, absent: bool = False, sketched: bool = False) -> Outcome:
        engine, turnstile = self._engine, self._turnstile
        self._usage.count_lookups()
        find_scale = functools.partial(turnstile.scale.look_again, self._exchange)
        situation = Situation(None, absent, turnstile.scale.value, find_scale, self._usage.survey, sketched)
        try:
            outcome = engine.step(rows, situation)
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

    def _gaps(self) -> list[str]:
        gaps = [
            "A rank that alters gradward's code or messages, and anyone on the job's network.",
            "Collectives of the script's own, such as a reduced loss.",
        ]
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
        return gaps

    def _on_step(self, optimizer: Optimizer, guarded: bool) -> None:
        engine = self._engine
        if not guarded:
            engine.roster.notice("bypassed", engine.steps)
        if count := sum(p.grad is not None and id(p) not in _GUARDS for p in held(optimizer)):
            engine.roster.notice("uncovered", engine.steps, count=count)

    def _retire(self) -> None:
        super()._retire()
        self._usage.remove()


def guard_to_extend(model: object, optimizers: Sequence[Optimizer], settings: Settings) -> ActiveGuard | None:
    """The model's guard, now also before `optimizers`, if they are new to it and all else is the same."""
    guards = (_GUARDS.get(id(each)) for each in model.parameters()) if isinstance(model, nn.Module) else ()
    guard = next((each for each in guards if isinstance(each, ActiveGuard)), None)
    if guard is None or not guard._wraps(model) or guard._engine.settings.describe() != settings.describe():
        return None
    earlier = guard._turnstile.optimizers
    if [*optimizer_problems(model, optimizers)] or any(innermost(each) in earlier for each in optimizers):
        return None
    taken = {id(parameter) for each in optimizers for parameter in held(innermost(each))}
    guard._take_on([*(each for each in earlier if taken.isdisjoint(map(id, held(each)))), *optimizers])
    return guard
