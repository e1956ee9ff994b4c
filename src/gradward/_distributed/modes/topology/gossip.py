"""A job with no global step: after each of its own, a rank mixes its weights with its neighbours'."""

import multiprocessing.util
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradward._base.errors import ArtefactError, ConfigError, GradwardError
from gradward._core.guard.base import BaseGuard
from gradward._core.guard.monitor import Monitor
from gradward._core.guard.readings import table_of
from gradward._core.guard.summary import Summary, summarise
from gradward._distributed.eager import eager
from gradward._distributed.hooks import MethodPatch
from gradward._distributed.modes.topology.edge import Edge, Message, close_edges
from gradward._distributed.modes.topology.neighbourhood import Neighbourhood
from gradward._distributed.modes.topology.plans import LEAST_MAJORITY
from gradward._distributed.modes.topology.summaries import TopologySummary
from gradward._distributed.optimizer_hooks import held, innermost

GAPS = (
    "The initial weights, which DDP copies from rank 0 unless init_sync=False.",
    "The name of a quiet attacker: its pull is bounded, but only loud faults are named.",
    "Buffers and the optimizer's state: each rank keeps its own.",
    "A rank that crashes its neighbours with an oversized message, and anyone on the job's network.",
    "Collectives of the script's own, which wait for every rank.",
)
_LONGEST_ACCUMULATION = 512


class GossipGuard(BaseGuard):
    """What `protect` returns under gossip. It knows this rank and its neighbours, and nobody else."""

    _engine: Neighbourhood

    def __init__(
        self,
        engine: Neighbourhood,
        monitor: Monitor,
        model: DistributedDataParallel,
        parameters: Sequence[torch.Tensor],
        optimizers: Sequence[Optimizer],
        edges: Sequence[Edge],
        deadline: float,
        report: dict[str, Any],
    ) -> None:
        super().__init__(engine, monitor)
        self._parameters, self._edges, self._deadline, self._report = parameters, edges, deadline, report
        self._before: torch.Tensor | None = None
        self._dropped = False  # This step's gradient was not finite.
        norms = (part for part in model.module.modules() if isinstance(part, _NormBase))
        self._statistics = [each for part in norms for each in part.buffers(recurse=False)]
        self._sound_statistics = [each.clone() for each in self._statistics]  # As of the last step.
        self._steps = self._protected = self._passes = 0
        self._missing: set[int] = set()
        self._leave = multiprocessing.util.Finalize(self, close_edges, (edges,), exitpriority=1)
        model.require_backward_grad_sync = model.require_forward_param_sync = False
        self._model = model
        MethodPatch(model, "_pre_forward", self._pre_forward)
        MethodPatch(model, "join_hook", _refuse_join)
        for optimizer in map(innermost, optimizers):
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_step_post_hook(self._after_step)

    def __reduce__(self) -> NoReturn:
        raise ConfigError("A job's guard cannot be copied or pickled. Save guard.state_dict() instead.")

    def summary(self) -> Summary:
        """`n` and `tolerance_left` are of this rank's neighbourhood; the worst placement is the job's."""
        engine = self._engine
        counts = {"optimizer_steps": self._steps, "protected_steps": self._protected}
        found = summarise(engine, self._monitor.recorder, "collective", list(GAPS), **counts)
        gone = self._missing - engine.roster.verdicts.keys()
        return TopologySummary(
            found | self._report,
            tolerance_left=max(found["tolerance_left"] - len(gone), 0),
            neighbours=list(engine.settings.workers[1:]),
            missing=list(engine.roster.names(sorted(self._missing))),
        )

    def observe(
        self,
        loss: Any = None,
        metric: Any = None,
        *,
        chance: float | None = None,
        lower_is_better: bool = False,
    ) -> None:
        """Watch this rank's own training loss, or a validation metric."""
        engine = self._engine
        table = table_of(engine.n, loss, metric, chance, lower_is_better)
        self._monitor.hear(engine, table, np.ones(engine.n, dtype=bool), engine.steps)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        mine = list(self._engine.settings.workers)
        if isinstance(state_dict, Mapping) and state_dict.get("workers", mine) != mine:
            raise ArtefactError(
                f"This state is not from rank {mine[0]} with neighbours {mine[1:]}. Under gossip each rank "
                "has evidence of its own: save and load a state for each, or start with a fresh guard."
            )
        super().load_state_dict(state_dict)

    def close(self) -> None:
        """End the audit log, and leave: the neighbours go on without this rank, which may step no more."""
        super().close()
        self._leave()

    @eager
    def _pre_forward(self, stock: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Any:
        # Trainers turn this back on, and DDP would then wait for every rank.
        self._model.require_backward_grad_sync = False
        self._passes += torch.is_grad_enabled() and self._model.training
        if self._passes > _LONGEST_ACCUMULATION:
            self._engine.roster.notice("no_optimizer", self._engine.steps, count=_LONGEST_ACCUMULATION)
        return stock(*inputs, **keywords)

    def _weights(self) -> torch.Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self._parameters])

    @eager
    def _before_step(self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not self._leave.still_active():
            raise ConfigError("This rank has left the gossip, and would now train alone. Call close() last.")
        if self._before is None:  # An optimizer that calls its parent's step() comes here twice.
            self._dropped = False
        self._before = self._weights()
        positional = len(arguments) > 1 and callable(arguments[1])
        if (closure := arguments[1] if positional else keywords.get("closure")) is None:
            return self._drop_if_not_finite(optimizer)

        def checked(*given: Any, **named: Any) -> Any:  # The backward pass runs inside the step.
            loss = closure(*given, **named)
            self._drop_if_not_finite(optimizer)
            return loss

        if positional:
            return (arguments[0], checked, *arguments[2:]), keywords
        return arguments, {**keywords, "closure": checked}

    def _drop_if_not_finite(self, optimizer: Optimizer) -> None:
        """Once in the optimizer's state, one such gradient would spoil every later step of this rank."""
        if getattr(optimizer, "found_inf", None) is not None:  # A GradScaler has the optimizer skip it.
            return
        gradients = (each.grad for each in held(optimizer) if each.grad is not None)
        finite = [(each._values() if each.is_sparse else each).isfinite().all() for each in gradients]
        if not all(finite):
            self._dropped = True
            for parameter in held(optimizer):
                parameter.grad = None

    @eager
    def _after_step(self, *_: object) -> None:
        # An optimizer that calls its parent's step() comes here twice.
        before, self._before = self._before, None
        if before is None:
            return
        engine, step, mine = self._engine, self._engine.steps, self._weights()
        for now, sound in zip(self._statistics, self._sound_statistics, strict=True):
            if self._dropped:  # The batch that spoilt the gradient has usually spoilt these too.
                now.data.copy_(sound)
            else:
                sound.copy_(now)
        if self._dropped:  # So the neighbours leave this rank out, and count it as they would the gradient.
            mine.fill_(torch.nan)
        heard = [Message(step, mine), *self._swap(Message(step, mine.cpu()))]
        in_step = np.array([message is not None and message.step == step for message in heard])
        try:
            mixed, outcome = engine.mix(before, [each.weights if each else None for each in heard], in_step)
        except GradwardError as error:
            self._assign(before)
            self._monitor.note_refusal(error, step)
            raise
        self._assign(mixed)
        self._steps, self._passes = self._steps + 1, 0
        self._protected += int(outcome.present.sum() >= LEAST_MAJORITY)
        self._monitor._absent = set(self._missing)  # Told already, and with the true cause.
        self._monitor.after_step(engine, outcome, sketched=True)
        engine.roster.take_events()

    def _swap(self, mine: Message) -> list[Message | None]:
        for edge in self._edges:
            edge.post(mine)
        until, roster = time.monotonic() + self._deadline, self._engine.roster
        heard = [edge.take(mine.step, until) for edge in self._edges]
        before, self._missing = self._missing, {at for at, each in enumerate(heard, 1) if each is None}
        for position in sorted(self._missing - before):
            edge = self._edges[position - 1]
            kind, what = "late", f"sent nothing for {self._deadline:g} s"
            if edge.ended:
                kind, what = ("lost", "died, or is out of reach") if edge.broken else ("departed", "has left")
            message = f"At step {mine.step}, neighbour {roster.spell([position])} {what}."
            roster.tell(
                kind, mine.step, f"{message} Rank {roster.spell([0])} goes on without it.", [position]
            )
        return heard

    @torch.no_grad()
    def _assign(self, weights: torch.Tensor) -> None:
        parts = weights.split([parameter.numel() for parameter in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.copy_(part.view(parameter.shape))


def _refuse_join(*_: object, **__: object) -> NoReturn:
    raise ConfigError("Gossip needs no Join: a rank that runs out of data calls guard.close(). Remove it.")
