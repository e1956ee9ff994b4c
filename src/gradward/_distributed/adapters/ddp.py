"""The guard as DistributedDataParallel's communication hook.

DDP inspects the hook's argument names and refuses string annotations, so they stay as they are.
"""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradward._base.errors import GradwardError, WorkerLostError
from gradward._base.events import Event
from gradward._base.text import listed
from gradward._core.aggregation.rows import Layout, Rows
from gradward._core.arrays import Flags, Indices
from gradward._core.guard.engine import Engine, Outcome
from gradward._distributed.eager import eager
from gradward._distributed.exchange import Exchange
from gradward._distributed.hooks import MethodPatch
from gradward._distributed.job import ActiveGuard, Job
from gradward._distributed.modes.columns import Columns
from gradward._distributed.replicas.buffers import Buffers
from gradward._distributed.replicas.digests import is_plain
from gradward._distributed.replicas.uneven_inputs import Attendance, GuardedJoinHook
from gradward._distributed.replicas.weights import Weights
from gradward._distributed.weakly import weakly


@dataclass(frozen=True)
class Bucket:
    gradients: torch.Tensor
    layout: Layout
    inbox: torch.Tensor
    arriving: Any
    future: torch.futures.Future[torch.Tensor]


class DDPGuard(ActiveGuard):
    _topology = "ddp"

    def __init__(
        self,
        engine: Engine,
        job: Job,
        exchange: Exchange,
        model: DistributedDataParallel,
        interval: int | None,
    ) -> None:
        super().__init__(engine, job, exchange)
        self._model = weakref.proxy(model)
        self._columns = Columns(job.parameters.values(), exchange)
        self._buckets: list[Bucket] = []
        # Kept from step to step: fresh memory of this size costs more in page faults than the rule does.
        self._inboxes: list[torch.Tensor] = []
        self._attendance = Attendance(engine.n)
        self._ignored = set(model.parameters_to_ignore)
        optimizers = self._turnstile.optimizers
        self._weights = Weights(job.module, self._ignored, optimizers, exchange, job.parameters, interval)
        self._sharing, self._told_of_buffers = Buffers(exchange, strict=self._mode == "verified"), False
        self._verified = False  # A checkpoint may be loaded between protect() and the first step.
        settings = engine.settings
        syncs = getattr(model, "forward_sync_buffers", None)
        self._shares_buffers = model.broadcast_buffers if syncs is None else syncs
        stock = engine.n < 3 or settings.action == "watch" or settings.rule.name == "mean"
        self._stock_buffers = stock and self._mode != "verified"

        model.register_comm_hook(self, _hook)
        # Only the Python reducer reads this list, and the model must stay free to be copied and saved.
        getattr(model, "_comm_hooks", []).clear()
        MethodPatch(model, "_sync_module_buffers", self._sync_buffers)
        MethodPatch(model, "join_hook", self._join_hook)
        MethodPatch(model, "_pre_forward", self._pre_forward)
        self._handles = [
            parameter.register_post_accumulate_grad_hook(weakly(self._note_gradient, position))
            for position, parameter in enumerate(job.parameters.values())
            if parameter.requires_grad
        ]
        with self._liveness.waiting():
            self._weights.verify(engine, 0, {}, initial=True)

    @torch.no_grad()
    def vouch(self, state_dict: Mapping[str, Any] | None = None) -> str:
        with self._liveness.waiting():
            stored = self._job.module.state_dict().keys()
            combined = {} if self._stock_buffers else self._buffers()
            if combined:
                self._combine_buffers(self._voters())
            saved = {name: buffer for name, buffer in combined.items() if name in stored}
            return self._weights.vouch(self._engine, saved, state_dict)

    def _gaps(self) -> list[str]:
        gaps = ["The initial weights, which DDP copies from rank 0 unless init_sync=False.", *super()._gaps()]
        if self._stock_buffers and self._buffers():
            gaps.insert(0, "Buffers: they are copied from rank 0, as in plain DDP.")
        if followed := sorted(map(repr, self._sharing.followed)):
            gaps.insert(
                0, f"Buffers that only rank 0 updates, and that all copy from it: {listed(followed)}."
            )
        if unchecked := sorted(map(repr, {*self._weights.unchecked, *self._weights.own})):
            gaps.insert(0, f"Not compared between replicas: {listed(unchecked)}.")
        return gaps

    def _wraps(self, model: object) -> bool:
        return any(proxy is self._model for proxy in weakref.getweakrefs(model))

    def _retire(self) -> None:
        super()._retire()
        for handle in self._handles:
            handle.remove()

    @eager
    def _note_gradient(self, position: int, _: torch.Tensor) -> None:
        self._turnstile.stray = True
        self._usage.note_gradient(position)
        self._weights.reached.add(position)
        self._look_for_collectives()

    def _buffers(self) -> dict[str, torch.Tensor]:
        named = self._job.module.named_buffers() if self._shares_buffers else ()
        return {name: buffer for name, buffer in named if name not in self._ignored and is_plain(buffer)}

    @eager
    def _pre_forward(self, stock: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Any:
        """Before its second step, DDP broadcasts the order of its buckets."""
        if not torch.is_grad_enabled():
            return stock(*inputs, **keywords)
        with contextlib.nullcontext() if self._model._has_rebuilt_buckets else self._liveness.waiting():
            prepared = stock(*inputs, **keywords)
        self._note_gradients_so_far()
        return prepared

    @eager
    def _sync_buffers(self, stock: Callable[[int], None], source: int) -> None:
        with self._liveness.waiting():
            if self._stock_buffers:
                return stock(source)
            voters = self._voters()
            if self._model._join_config.enable:
                voters = self._attendance.present_among(voters, self._exchange)
            return self._combine_buffers(voters)

    def _voters(self) -> Flags:
        """A verdict may be wrong, and must not leave the honest ranks in a minority. Only proof bars one."""
        return ~self._engine.roster.flags(self._engine.roster.proven)

    def _combine_buffers(self, voters: Flags) -> None:
        engine = self._engine
        ranks = Attendance.with_tie_breaker(voters, self._voters())
        ranks = ranks[np.argsort((engine.named | ~voters)[ranks], kind="stable")]
        if (wrong := self._share_buffers(self._buffers(), ranks)) and not self._told_of_buffers:
            self._told_of_buffers, first = True, engine.roster.names(ranks[:1].tolist())
            message = (
                f"At step {engine.steps}, {listed(list(map(repr, wrong)), 3)} on rank {first[0]} was far "
                "from what most ranks hold. It was replaced, where plain DDP would have copied it to all. If "
                "the script means to change a buffer that much, do so on every rank."
            )
            self._monitor.recorder.tell(Event("buffer_replaced", engine.steps, message, first), shared=False)

    def _share_buffers(self, buffers: Mapping[str, torch.Tensor], voters: Indices) -> list[str]:
        return self._sharing.share(buffers, voters)

    def _join_hook(self, stock: Callable[..., Any], **keywords: Any) -> GuardedJoinHook:
        return GuardedJoinHook(stock(**keywords), self._attendance, self._liveness, self._after_join)

    @torch.no_grad()
    def _after_join(self, stock: Callable[[], None]) -> None:
        """Stock DDP hands out the weights of the highest rank that finished last, whoever that is."""
        engine, attendance = self._engine, self._attendance
        self._weights.uneven |= attendance.was_uneven
        if engine.settings.action == "watch" or (
            engine.settings.rule.name == "mean" and not engine.named.any()
        ):
            return stock()
        leaders = attendance.latest(~engine.named)
        # A verdict may be wrong, so the named vote too where that makes a majority of the job.
        if 2 * (level := attendance.level_with(leaders) & self._voters()).sum() > engine.n:
            leaders = level
        self._combine_buffers(leaders)
        if not attendance.was_uneven:
            self._weights.verify(engine, engine.steps, {})
        return self._turnstile.scale.follow(self._exchange, self._weights.follow(leaders))

    @eager
    def _receive(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """Start each bucket's exchange when it is ready, and judge whole rows once the last is in."""
        gradients, position = bucket.buffer(), bucket.index()
        if position == 0:
            self._buckets = []
        inbox = self._inbox(position, gradients)
        devices = [] if gradients.device.type == "cpu" else [gradients.device]
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)  # type: ignore[arg-type]
        layout = self._columns.of_bucket(bucket.parameters())
        self._buckets.append(
            Bucket(gradients, layout, inbox, self._exchange.collect(gradients, inbox), future)
        )
        if bucket.is_last():
            buckets, self._buckets = self._buckets, []
            del self._inboxes[len(buckets) :]
            try:
                with torch.no_grad(), self._liveness.waiting():
                    self._deliver(buckets, self._reduce(buckets))
            except GradwardError as refusal:
                self._refuse(buckets, refusal)
            for done in buckets:
                done.future.set_result(done.gradients)
        return future

    def _inbox(self, position: int, gradients: torch.Tensor) -> torch.Tensor:
        width = self._exchange.shares(len(gradients))[self._exchange.rank]
        if [(kept.shape[1], kept.dtype) for kept in self._inboxes[position : position + 1]] != [
            (width, gradients.dtype)
        ]:
            del self._inboxes[position:]
            self._inboxes.append(self._exchange.inbox_for(gradients))
        return self._inboxes[position]

    def _reduce(self, buckets: list[Bucket]) -> Outcome:
        engine = self._engine
        for bucket in buckets:
            bucket.arriving.wait()
        rows = self._rows(buckets, self._columns.of_shard([bucket.layout for bucket in buckets]))
        named = len(engine.roster.verdicts)
        outcome = self._judge(rows, self._attendance.absent)
        step = engine.steps - 1
        self._attendance.note(outcome.present)
        # A new verdict may have its cause in the worker's weights.
        due = not self._verified or len(engine.roster.verdicts) > named
        due |= step % self._weights.interval == 0 and not outcome.measured.same_step
        if due and outcome.present.all():
            self._verified = True
            self._weights.verify(engine, step, {})
            engine.policy(step).stop_if_named()
        return outcome

    def _rows(self, buckets: list[Bucket], layout: Layout) -> Rows:
        return Rows.of([bucket.inbox for bucket in buckets], layout, self._exchange.total)

    def _deliver(self, buckets: list[Bucket], outcome: Outcome) -> None:
        engine, exchange, update = self._engine, self._exchange, outcome.update
        present = int(outcome.present.sum())
        divisor = engine.n if present == engine.n or self._model._divide_by_initial_world_size else present
        if outcome.skip and engine.settings.action != "watch":
            leaving = []
            for bucket in buckets:
                bucket.gradients.fill_(torch.inf)  # What makes every rank's scaler skip.
        elif update is None:
            leaving = [exchange.plain_mean(bucket.gradients, divisor) for bucket in buckets]
        else:
            shares = update.split([bucket.inbox.shape[1] for bucket in buckets])
            leaving = [
                exchange.spread(share, bucket.inbox, bucket.gradients)
                for share, bucket in zip(shares, buckets, strict=True)
            ]
        for work in leaving:
            work.wait()
        if engine.keeps_previous and update is not None:
            if engine.previous is None:
                engine.previous = update.new_empty(self._columns.width)
            for bucket in buckets:
                bucket.layout.put(bucket.gradients / (outcome.scale or 1), engine.previous)
        if update is not None and divisor != present:
            for bucket in buckets:
                bucket.gradients.mul_(present / divisor)

    def _refuse(self, buckets: list[Bucket], refusal: GradwardError) -> None:
        """Raise from `backward()`, once DDP has finished: raising in the hook would break it for good."""
        for bucket in buckets:
            bucket.gradients.zero_()
        self._turnstile.refusal = refusal
        if self._attendance.absent:  # This rank runs no backward pass.
            self._attendance.refusal = refusal
            return

        def fail() -> None:
            raise refusal

        # DDP queues its own last step after this hook returns, so ours joins the queue a second time.
        # With a rank lost, that step would only fail in its turn, and less clearly.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(fail if isinstance(refusal, WorkerLostError) else lambda: queue(fail))


def _hook(guard: DDPGuard, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return guard._receive(bucket)
