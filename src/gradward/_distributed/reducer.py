"""One backward pass through the guard, for every mode in which all ranks take a step together."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from gradward._base.events import Event
from gradward._base.text import listed
from gradward._core import (
    BATCH_FIELDS,
    EPSILON,
    METADATA,
    METRIC_SIGN,
    RATE,
    Guard,
    Moments,
    Outcome,
    PendingStep,
    Readings,
    Rows,
    StepInputs,
    Value,
    as_floats,
    metric_event,
)
from gradward._distributed.backward_graph import BackwardGraph
from gradward._distributed.batches import Batches
from gradward._distributed.drain import Drain, drain_folder
from gradward._distributed.exchange import MetadataQueue
from gradward._distributed.hooks import OptimizerStepHooks, is_zero_redundancy, parameters_of
from gradward._distributed.job import Job
from gradward._distributed.liveness.monitor import Liveness
from gradward._distributed.replicas.rollback import Rollback

LONGEST_ACCUMULATION = 512  # Backward passes. More mean an optimizer that the guard does not know.


class Reducer:
    """Takes a mode's measured gradients through a step of the guard, and supplies what only a job knows.

    That is the loss scale, the optimizer's state, the ranks' batches, losses and messages, and whether
    gradients are being accumulated.
    """

    def __init__(
        self,
        job: Job,
        guard: Guard,
        hooks: OptimizerStepHooks,
        metadata: MetadataQueue,
        moments: Callable[[], Iterable[Moments]],
    ) -> None:
        """`moments` reads Adam's state on this rank."""
        self._job, self._guard, self._hooks, self._exchange = job, guard, hooks, job.need_exchange()
        self.liveness = Liveness(self._exchange, job.handshake, guard.monitor.recorder.emit)
        self.readings, self._metadata, self._moments = Readings(), metadata, moments
        self.batches = Batches(
            job.options.loader, private=job.account is not None, traced="replay" in job.features
        )
        module, snapshots = job.model.module, job.checked.snapshots
        self._rollback = None if snapshots is None else Rollback(module, hooks.optimizers, *snapshots)
        self._drain = None if (folder := drain_folder(job)) is None else Drain(job, guard, folder)
        self._earlier_gradient: tuple[torch.Tensor, weakref.ref[torch.Tensor]] | None = None
        self._graph = BackwardGraph(module, job.replica.ranks if job.replica else ())
        self._has_suspect = False
        self.collective: str | None = None  # The first that was found in the backward pass.
        hooks.before_step, hooks.after_step = self._before_update, self._after_update
        if guard.engine.n >= 3 and (found := self._graph.in_modules()):
            self._report_collective(found)
        self._warn_of_rare_rows()

    def note_gradients_so_far(self) -> None:
        """Before a backward pass. One parameter's gradient shows whether the script clears them meanwhile."""
        parameters = self._job.model.parameters.values() if self._hooks.awaits_step else ()
        self._earlier_gradient = next(
            ((p, weakref.ref(p.grad)) for p in parameters if p.grad is not None), None
        )

    @property
    def is_mid_step(self) -> bool:
        """Whether an earlier backward pass awaits the optimizer. Verdicts must come even if none steps."""
        return self._hooks.awaits_step and self._hooks.unused_updates < LONGEST_ACCUMULATION

    def is_accumulating(self) -> bool:
        """Whether this backward pass adds to the gradients of an earlier one."""
        if self._earlier_gradient is None or not self.is_mid_step:
            return False
        parameter, gradient = self._earlier_gradient
        return parameter.grad is not None and parameter.grad is gradient()

    def look_for_collectives(self) -> None:
        """Call it from hooks in the backward pass."""
        if self._guard.engine.n >= 3 and (found := self._graph.in_running_pass()):
            self._hooks.mixed = True
            self._report_collective(found)

    def judge(self, rows: Rows, inputs: StepInputs) -> Outcome:
        with self.stepping(rows, inputs) as step:
            pass
        return self._guard.engine.decide(step)

    @contextlib.contextmanager
    def stepping(self, rows: Rows, inputs: StepInputs, screen: bool = True) -> Iterator[PendingStep]:
        """`judge`, with a block in which the mode may audit the gradients, by default once screened."""
        guard, engine, hooks = self._guard, self._guard.engine, self._hooks
        batches = torch.zeros((engine.n, BATCH_FIELDS), dtype=torch.float64, device=rows.device)
        batches[self._job.worker] = self.batches.take(engine.steps, self._has_suspect, rows.device)
        replica, readings = self._job.replica, self._take_readings()
        nominates = replica is None or replica.nominates(engine.steps)
        moments = list(self._moments()) if nominates else []
        inputs = replace(inputs, scale=hooks.scale.value, batches=batches, moments=moments)
        try:
            with guard.stepping(rows, inputs, readings=readings) as step:
                if engine.lacks_scale(step):
                    engine.set_scale(step, hooks.scale.look_again(self._exchange))
                if screen:
                    engine.screen(step)
                yield step
                outcome = engine.decide(step)
                self._receive_metadata(outcome)
            if self._rollback is not None:
                self._rollback.plan(engine, guard.monitor, outcome, inputs.absent)
        finally:
            self.liveness.step = engine.steps
        hooks.note_update(outcome.skip)
        self._has_suspect = bool((outcome.present & outcome.excluded & ~engine.named).any())
        if inputs.absent:
            hooks.unused_updates = 0
        elif hooks.unused_updates > LONGEST_ACCUMULATION:
            engine.roster.emit_once("no_optimizer", engine.steps, count=LONGEST_ACCUMULATION)
        if engine.settings.action != "watch":
            hooks.scale.owed = max(hooks.scale.owed, outcome.refund)

    def share_file(self, kind: str, data: dict[str, Any]) -> None:
        """Tell the other ranks of a checkpoint or a manifest, at the next step."""
        self._metadata.post([kind, self._guard.engine.steps, data])

    def restart(self) -> None:
        """After a state has been loaded."""
        self.readings.take()
        self._hooks.unused_updates = 0
        if self._rollback is not None:
            self._rollback.forget()

    def record_last_metric(self) -> None:
        """No step is left to carry it to the other ranks, so it is recorded as this rank's alone."""
        line, engine = as_floats(self.readings.take()), self._guard.engine
        if line[METRIC_SIGN]:
            self._guard.monitor.recorder.emit(metric_event(line[None], engine.n, engine.steps), shared=False)

    def gaps(self) -> Iterator[str]:
        """What this job leaves uncovered, beyond what its mode always does."""
        if self.collective:
            yield (
                f"Every step with a collective in its backward pass ({self.collective}): it carries one "
                "rank's loss into all gradients."
            )
        if (replica := self._job.replica) is not None:
            yield replica.gap()
        if any(map(is_zero_redundancy, self._hooks.optimizers)):
            yield "ZeroRedundancyOptimizer: each rank updates some weights for all."
        names = {id(parameter): name for name, parameter in self._job.model.module.named_parameters()}
        uncovered = [
            repr(names.get(id(parameter), f"a tensor of shape {tuple(parameter.shape)}"))
            for optimizer in self._hooks.optimizers
            for parameter in parameters_of(optimizer)
            if parameter.requires_grad and id(parameter) not in self._job.protected
        ]
        if uncovered:
            yield f"Parameters that are trained, but that no protected model reduces: {listed(uncovered)}."

    def _warn_of_rare_rows(self) -> None:
        """A static rule outvotes the few ranks that have a rare token in their batch."""
        engine, modules = self._guard.engine, self._job.model.module.named_modules()
        rule, kinds = engine.settings.rule.name, torch.nn.Embedding | torch.nn.EmbeddingBag
        tables = [
            repr(name or "weight")
            for name, each in modules
            if isinstance(each, kinds) and each.weight.requires_grad
        ]
        if tables and rule not in ("auto", "mean") and engine.settings.action != "watch":
            engine.roster.emit_once("outvoted", 0, parameters=listed(tables), rule=rule)

    def _take_readings(self) -> dict[int, Value]:
        line = self.readings.take()
        groups = (group for optimizer in self._hooks.optimizers for group in optimizer.param_groups)
        rate = next((group.get("lr") for group in groups), None)
        line[RATE] = rate.reshape(()) if isinstance(rate, torch.Tensor) else float(rate or 0)
        line[METADATA] = self._metadata.pack()
        if self._job.account is not None:
            line[EPSILON] = self._job.account.epsilon
        return line

    def _receive_metadata(self, outcome: Outcome) -> None:
        roster, monitor = self._guard.engine.roster, self._guard.monitor
        table, checkpoints = monitor.table(outcome), []
        for rank, (kind, step, data) in self._metadata.deliver(self._exchange, table[:, METADATA]):
            if rank != self._job.rank:
                monitor.note_file(kind, step, data, roster.names([self._job.worker_of(rank)]))
            if kind == "checkpoint":
                checkpoints.append(step)
        if self._job.account is not None:
            monitor.budgets.update(dict(zip(roster.workers, table[:, EPSILON].tolist(), strict=True)))
        if self._drain is not None and checkpoints:
            self._drain.after_checkpoint(max(checkpoints))

    def _report_collective(self, name: str) -> None:
        if self.collective is None:
            self.collective = name
            message = (
                f"THE JOB IS NOT PROTECTED while its backward pass has a collective ({name}). That carries "
                "each rank's loss into every rank's gradient, so one bad rank can spoil them all. To be "
                "protected, gather without gradients, and use plain BatchNorm in place of SyncBatchNorm."
            )
            event = Event("backward_collective", self._guard.engine.steps, message, data={"function": name})
            self._guard.monitor.recorder.emit(event, shared=False)

    def _before_update(self, optimizer: Optimizer, guarded: bool) -> None:
        engine, protected = self._guard.engine, self._job.protected
        if not guarded:
            engine.roster.emit_once("bypassed", engine.steps)
        if count := sum(p.grad is not None and id(p) not in protected for p in parameters_of(optimizer)):
            engine.roster.emit_once("uncovered", engine.steps, count=count)
        if self._rollback is not None:
            self._rollback.before_update()

    def _after_update(self) -> None:
        if self._rollback is not None:
            self._rollback.after_update(self._guard.engine)
