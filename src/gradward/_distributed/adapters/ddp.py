"""The adapter for DistributedDataParallel, whose communication hook takes the gradients to the mode.

DDP inspects the hook's argument names and refuses string annotations, so they stay as they are.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from gradward._base import torch_compat
from gradward._base.errors import GradwardError, WorkerLostError
from gradward._base.text import listed
from gradward._distributed.adapters.base import Adapter
from gradward._distributed.exchange import Exchange
from gradward._distributed.hooks import eager, weakly
from gradward._distributed.job import ModelFacts
from gradward._distributed.modes.base import JobMode
from gradward._distributed.modes.gossip.mode import GossipMode
from gradward._distributed.modes.replicated import ReplicatedMode
from gradward._distributed.refusals import parameter_problems

Future = torch.futures.Future[torch.Tensor]


class DDPAdapter(Adapter):
    """Hands DDP's buckets, buffers and `Join` to a mode for whole replicas, or turns them off for gossip."""

    torch_parts = "ddp"
    _mode: ReplicatedMode

    def __init__(self, model: DistributedDataParallel) -> None:
        # DDP's reducer holds this adapter where no collector can see, so it must not hold DDP in turn.
        self._reference: Any = weakref.ref(model)
        self._waiting: list[tuple[Future, torch.Tensor]] = []  # This pass's buckets.
        self._handles: list[RemovableHandle] = []
        self.refusal: GradwardError | None = None  # Of a step in which this rank had no data.

    @property
    def _model(self) -> DistributedDataParallel:
        model: DistributedDataParallel = self._reference()
        return model

    @property
    def _module(self) -> nn.Module:
        module: nn.Module = self._model.module
        return module

    @staticmethod
    def accepts(model: object) -> bool:
        return isinstance(model, DistributedDataParallel)

    def exchange(self) -> Exchange:
        return Exchange(self._model.process_group, self._model.device)

    def problems(self) -> Iterator[str]:
        model = self._model
        if torch_compat.has_comm_hook(model):
            yield (
                "The model already has a communication hook, and DDP allows one. Call protect() once, alone."
            )
        elif torch_compat.is_patched(model):
            yield "The model is protected already. Call protect() once, with a list of all its optimizers."
        if hasattr(model, "buffer_hook"):
            yield "The model already has a hook for its buffers, which the guard combines. Remove it."
        for option in torch_compat.options_that_skip_hooks(model):
            yield f"DDP's {option} takes gradients past the guard. Turn it off."
        if any(map(torch_compat.has_optimizer_in_backward, model.parameters())):
            yield "An optimizer in the backward pass steps before the guard has judged. Use a plain one."
        if len({parameter.device for parameter in model.parameters() if parameter.requires_grad}) > 1:
            yield "The model spans several devices. Give each rank one device."
        yield from parameter_problems(self._module)

    def features(self) -> dict[str, str]:
        model, parts = self._model, dict(self._module.named_modules())
        features = {flag: flag for flag in ("find_unused_parameters", "static_graph") if getattr(model, flag)}
        tables = nn.Embedding | nn.EmbeddingBag
        own = [name for name, part in parts.items() if isinstance(part, tables) and part.max_norm is not None]
        own += [name for name, _ in self._module.named_parameters() if name in model.parameters_to_ignore]
        if own:
            features["own_weights"] = listed(list(map(repr, own)))
        if any(isinstance(part, nn.SyncBatchNorm) for part in parts.values()):
            features["sync_batch_norm"] = "SyncBatchNorm"
        return features

    def facts(self) -> ModelFacts:
        model, syncs = self._model, getattr(self._model, "forward_sync_buffers", None)
        reduced = torch_compat.reduced_parameter_ids(model)
        return ModelFacts(
            module=self._module,
            parameters={name: each for name, each in self._module.named_parameters() if id(each) in reduced},
            stack="ddp",
            ignored=frozenset(model.parameters_to_ignore),
            divides_buckets=getattr(model, "batched_grad_copy", False),
            bucket_views=model.gradient_as_bucket_view,
            shares_buffers=model.broadcast_buffers if syncs is None else syncs,
            gaps=("The initial weights, which DDP copies from rank 0 unless init_sync=False.",),
        )

    def attach(self, mode: JobMode) -> None:
        model = self._model
        if isinstance(mode, GossipMode):
            model.require_backward_grad_sync = model.require_forward_param_sync = False
            unsynced = functools.partial(self._pre_forward_unsynced, mode)
            torch_compat.patch_ddp(model, pre_forward=unsynced, join_hook=lambda *_, **__: mode.check_join())
        elif isinstance(mode, ReplicatedMode):
            self._mode = mode
            torch_compat.set_comm_hook(model, self, _hook)
            torch_compat.patch_ddp(
                model,
                pre_forward=self._pre_forward,
                post_forward=self._post_forward,
                sync_buffers=self._sync_buffers,
                join_hook=self._join_hook,
            )
            self._handles = [
                parameter.register_post_accumulate_grad_hook(weakly(mode.note_gradient, position))
                for position, parameter in enumerate(mode.job.model.parameters.values())
                if parameter.requires_grad
            ]
            mode.replicas.compare_initial_weights()

    def wraps(self, model: object) -> bool:
        return model is self._model

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    @eager
    def receive(self, bucket: dist.GradBucket) -> Future:
        """Each bucket's result is due only once the last is in, and whole gradients can be judged."""
        gradients, model = bucket.buffer(), self._model
        devices = [] if gradients.device.type == "cpu" else [gradients.device]
        future: Future = torch.futures.Future(devices=devices)  # type: ignore[arg-type]
        self._waiting[bucket.index() :] = [(future, gradients)]
        with torch.no_grad():
            self._mode.submit(bucket.index(), gradients, bucket.parameters())
        if bucket.is_last():
            waiting, self._waiting = self._waiting, []
            results = [gradients for _, gradients in waiting]
            try:
                results = self._mode.reduce(
                    regrouped=torch_compat.has_rebuilt_buckets(model),
                    divides_by_all=torch_compat.divides_by_all_ranks(model),
                )
            except GradwardError as refusal:
                self._raise_after_backward(refusal)
            for (each, _), result in zip(waiting, results, strict=True):
                each.set_result(result)
        return future

    def _raise_after_backward(self, refusal: GradwardError) -> None:
        """Raising in the hook would break DDP for good."""
        if self._mode.replicas.attendance.absent:  # This rank runs no backward pass.
            self.refusal = refusal
            return

        def fail() -> None:
            raise refusal

        # DDP queues its own last step after this hook returns, so ours joins the queue a second time.
        # With a rank lost, that step would only fail in its turn, and less clearly.
        queue = torch_compat.call_after_backward
        queue(fail if isinstance(refusal, WorkerLostError) else lambda: queue(fail))

    @eager
    def _pre_forward(self, stock: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Any:
        self._mode.before_sync()
        self._mode.reducer.batches.note_inputs(inputs, keywords)
        # Before its second step, DDP broadcasts the order of its buckets.
        waits = torch.is_grad_enabled() and not torch_compat.has_rebuilt_buckets(self._model)
        with self._mode.reducer.liveness.waiting() if waits else contextlib.nullcontext():
            prepared = stock(*inputs, **keywords)
        self._mode.before_forward()
        return prepared

    @eager
    def _post_forward(self, stock: Callable[[Any], Any], output: Any) -> Any:
        self._mode.after_forward()
        return stock(output)

    @eager
    def _pre_forward_unsynced(
        self, mode: GossipMode, stock: Callable[..., Any], /, *inputs: Any, **keywords: Any
    ) -> Any:
        # Trainers turn this back on, and DDP would then wait for every rank.
        self._model.require_backward_grad_sync = False
        if torch.is_grad_enabled() and self._model.training:
            mode.count_pass()
        return stock(*inputs, **keywords)

    @eager
    def _sync_buffers(self, stock: Callable[[int], None], source: int) -> None:
        self._mode.replicas.sync_buffers(lambda: stock(source), torch_compat.is_under_join(self._model))

    def _join_hook(self, stock: Callable[..., JoinHook], **keywords: Any) -> JoinHook:
        self._mode.check_join()
        return _GuardedJoinHook(stock(**keywords), self, self._mode)


def _hook(adapter: DDPAdapter, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return adapter.receive(bucket)


class _GuardedJoinHook(JoinHook):
    """DDP's own hook for a rank that has run out of data, with that rank marked as absent."""

    def __init__(self, stock: JoinHook, adapter: DDPAdapter, mode: ReplicatedMode) -> None:
        self._stock, self._adapter = stock, adapter
        self._replicas, self._liveness = mode.replicas, mode.reducer.liveness

    def main_hook(self) -> None:
        self._replicas.attendance.absent, self._adapter.refusal = True, None
        try:
            with self._liveness.waiting():
                self._stock.main_hook()
        finally:
            self._replicas.attendance.absent = False
        if self._adapter.refusal is not None:
            raise self._adapter.refusal

    def post_hook(self, is_last_joiner: bool) -> None:
        with self._liveness.waiting():
            self._replicas.after_join(lambda: self._stock.post_hook(is_last_joiner))
