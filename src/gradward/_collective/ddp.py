"""The guard as DistributedDataParallel's communication hook.

DDP inspects the hook's argument names and refuses string annotations, so they stay as they are.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradward._aggregation.layout import Layout
from gradward._aggregation.rows import Rows
from gradward._collective.columns import Columns
from gradward._collective.exchange import Exchange
from gradward._errors import ConfigError, GradwardError
from gradward._guard.base import BaseGuard
from gradward._guard.engine import Engine


@dataclass(frozen=True)
class _Bucket:
    gradients: torch.Tensor
    layout: Layout
    inbox: torch.Tensor
    arriving: Any
    future: torch.futures.Future[torch.Tensor]


class DDPGuard(BaseGuard):
    """What `protect` returns for a DDP model. Workers are the ranks of the model's process group."""

    def __init__(self, engine: Engine, exchange: Exchange, parameters: list[nn.Parameter]) -> None:
        super().__init__(engine)
        self._exchange, self._columns = exchange, Columns(parameters, exchange)
        self._buckets: list[_Bucket] = []
        # Kept from step to step: fresh memory of this size costs more in page faults than the rule does.
        self._inboxes: list[torch.Tensor] = []
        self._refusal: GradwardError | None = None
        self._parameters, self._reduced = parameters, False

    def _attach(self, model: DistributedDataParallel, optimizer: torch.optim.Optimizer) -> None:
        model.register_comm_hook(_Link(self), _hook)
        optimizer.register_step_pre_hook(self._before_optimizer_step)
        optimizer.register_step_post_hook(self._after_optimizer_step)

    def __reduce__(self) -> NoReturn:
        raise ConfigError("A job's guard cannot be copied or pickled. Save guard.state_dict() instead.")

    def _receive(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """Start each bucket's exchange when it is ready, and judge whole rows once the last is in."""
        gradients, position = bucket.buffer(), bucket.index()
        if position == 0:
            self._buckets, self._refusal = [], None
        inbox = self._inbox(position, gradients)
        devices = [] if gradients.device.type == "cpu" else [gradients.device]
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)  # type: ignore[arg-type]
        layout = self._columns.of_bucket(bucket.parameters())
        self._buckets.append(
            _Bucket(gradients, layout, inbox, self._exchange.collect(gradients, inbox), future)
        )
        if bucket.is_last():
            buckets, self._buckets, self._reduced = self._buckets, [], True
            del self._inboxes[len(buckets) :]
            with torch.no_grad():
                self._reduce(buckets)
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

    def _reduce(self, buckets: list[_Bucket]) -> None:
        engine, exchange = self._engine, self._exchange
        for bucket in buckets:
            bucket.arriving.wait()
        layout = self._columns.of_shard([bucket.layout for bucket in buckets])
        try:
            update = engine.step(Rows.of([bucket.inbox for bucket in buckets], layout, exchange.total)).update
        except GradwardError as refusal:
            self._refuse(buckets, refusal)
            return
        finally:
            engine.roster.take_events()  # They have been logged.
        if update is None:
            leaving = [exchange.plain_mean(bucket.gradients) for bucket in buckets]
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
                bucket.layout.put(bucket.gradients, engine.previous)

    def _refuse(self, buckets: list[_Bucket], refusal: GradwardError) -> None:
        """Raise from `backward()`, once DDP has finished: raising in the hook would break it for good."""
        for bucket in buckets:
            bucket.gradients.zero_()
        self._refusal = refusal

        def fail() -> None:
            raise refusal

        # DDP queues its own last step after this hook returns, so ours joins the queue a second time.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(fail))

    def _before_optimizer_step(self, *_: object) -> None:
        # Zero gradients are not enough for a caller that swallows the error: momentum would still move.
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            raise refusal

    def _after_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        # Afterwards, since some optimizers run the backward pass inside their step.
        engine, reduced, self._reduced = self._engine, self._reduced, False
        if not reduced and any(parameter.grad is not None for parameter in self._parameters):
            engine.roster.notice("bypassed", engine.steps)
        trained = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
        if count := sum(parameter not in self._columns for parameter in trained):
            engine.roster.notice("uncovered", engine.steps, count=count)


@dataclass(frozen=True)
class _Link:
    guard: DDPGuard

    def __reduce__(self) -> tuple[Any, ...]:
        # DDP keeps this in the model, which must stay free to be copied and saved. A copy has no hook.
        return tuple, ()


def _hook(link: _Link, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return link.guard._receive(bucket)
