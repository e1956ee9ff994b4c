"""The adapter for Megatron-Core's DDP: one model chunk, or a rank's list of them."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from gradward._distributed.adapters.flat import FlatAdapter, Fragment, version_problems, wrap
from gradward._distributed.exchange import Exchange
from gradward._distributed.hooks import OuterOptimizer, parameters_of
from gradward._distributed.job import ModelFacts
from gradward._distributed.mesh import Mesh
from gradward._distributed.modes.native.flat import Run

TESTED = ("0.16",)


class MegatronAdapter(FlatAdapter):
    """Gates each group of buckets before its reduction, and has the pass judged after the last chunk's."""

    name = "Megatron"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._chunks = _chunks_of(model)
        self._parts: list[Any] = []  # The optimizers that Megatron has chained.
        self._finished: set[int] = set()  # The chunks whose reduction is complete.

    @staticmethod
    def accepts(model: object) -> bool:
        kinds, chunks = sys.modules.get("megatron.core.distributed"), _chunks_of(model)
        return bool(
            kinds and chunks and all(isinstance(each, kinds.DistributedDataParallel) for each in chunks)
        )

    def exchange(self) -> Exchange:
        group = self._chunks[0].dp_group
        if self.mesh().grid.size > group.size():
            group = dist.group.WORLD
        return Exchange(group, next(self._chunks[0].parameters()).device)

    def mesh(self) -> Mesh:
        groups = self._chunks[0].dp_group, self._chunks[0].tp_group, self._chunks[0].pp_group
        data, tensor, pipeline = map(dist.get_process_group_ranks, groups)
        return Mesh.of(data, tensor, pipeline)

    def optimizers(self, given: Sequence[Any]) -> Sequence[Any]:
        if len(given) != 1 or not hasattr(given[0], "get_loss_scale"):
            return given
        parts = getattr(given[0], "chained_optimizers", given)
        self._parts = [each for each in parts if getattr(each, "optimizer", None) is not None]
        inner = [each.optimizer for each in self._parts]
        self._outer = OuterOptimizer(given[0], inner, self.facts().parameters.values())
        return [self._outer]

    def problems(self) -> Iterator[str]:
        chunk = self._chunks[0]
        if unknown := [*version_problems(self.name, sys.modules["megatron.core"].__version__, TESTED)]:
            yield from unknown
            return
        if "finish_grad_sync" in vars(chunk):
            yield "The model is protected already. Call protect() once, with all of this rank's chunks."
        if self._outer is None:
            yield "Pass the optimizer that get_megatron_optimizer() has made for these chunks."
        ours = set(self.facts().parameters.values())
        covered = sum(each.tensor in ours for each in self.fragments())
        if covered < sum(len([*parameters_of(each.optimizer)]) for each in self._parts):
            yield "The optimizer also trains weights outside these chunks. Pass a list of all this rank's."
        buckets = [each for group in self._bucket_groups() for each in group.buckets]
        settings = {
            "Context parallel": chunk.dp_cp_group.size() > chunk.dp_group.size(),
            "Expert parallel": any(each.expert_parallel_bucket_groups for each in self._chunks),
            "A mesh that does not span the job": self.mesh().grid.shape[1] > 1 and not self.mesh().spans_job,
            "cuda_graph_impl": getattr(chunk.config, "cuda_graph_impl", "none") != "none",
            "reuse_grad_buf_for_mxfp8_param_ag": chunk.ddp_config.reuse_grad_buf_for_mxfp8_param_ag,
            "A main_grad outside the gradient buffer": any(
                getattr(each, "params_with_extra_main_grads", None) for each in buckets
            ),
        }
        for setting in itertools.compress(settings, settings.values()):
            yield f"{setting} is not covered under Megatron. Use data, tensor and pipeline parallel alone."

    def facts(self) -> ModelFacts:
        stages = self._chunks[0].pp_group
        names = (f"stage{stages.rank() + at * stages.size()}" for at in itertools.count())
        module = nn.ModuleDict({name: each.module for name, each in zip(names, self._chunks, strict=False)})
        if len(module) == stages.size() == 1:
            module = self._chunks[0].module
        trained = {name: each for name, each in module.named_parameters() if hasattr(each, "main_grad")}
        return ModelFacts(module=module, parameters={**trained}, stack="megatron", flat=True)

    def fragments(self) -> Iterator[Fragment]:
        for part in self._parts:
            inner = part.optimizer
            if hasattr(part, "model_param_group_index_map"):  # The distributed optimizer.
                for each, (group, at) in part.model_param_group_index_map.items():
                    place, master = part._get_model_param_range_map(each)["param"], inner.param_groups[group]
                    yield Fragment(each, place.start, inner, master["params"][at], slice(0, place.size))
            else:
                masters = set(parameters_of(inner))
                for each in self.facts().parameters.values():
                    if (master := getattr(each, "main_param", each)) in masters:
                        yield Fragment(each, 0, inner, master, slice(0, each.numel()))

    def hook(self) -> None:
        for group in self._bucket_groups():
            wrap(group, "start_grad_sync", self._reduce, group, list(map(self._run_in, group.buckets)))
        for chunk in self._chunks:
            wrap(chunk, "finish_grad_sync", self._finish, id(chunk))
        if scalers := [each.grad_scaler for each in self._parts if getattr(each, "grad_scaler", None)]:
            self._mode.hooks.scale.source = lambda: scalers[0].scale

    def fill(self, value: float) -> None:
        for group in self._bucket_groups():
            for bucket in group.buckets:
                bucket.grad_data.fill_(value)

    def _bucket_groups(self) -> Iterator[Any]:
        return (group for chunk in self._chunks for group in chunk.bucket_groups)

    def _run_in(self, bucket: Any) -> Run:
        first = bucket.grad_data.storage_offset()
        starts = [(each, each.main_grad.storage_offset() - first) for each in bucket.params_list]
        return self.run_of(bucket.grad_data, sorted(starts, key=lambda pair: pair[1]))

    def _reduce(
        self, stock: Callable[..., None], group: Any, runs: list[Run], *more: Any, **keywords: Any
    ) -> None:
        """In the first step Megatron may start a reduction that is under way, and then does nothing."""
        with self._mode.reducing(runs if group.grad_reduce_handle is None else ()):
            stock(*more, **keywords)

    def _finish(self, stock: Callable[..., None], chunk: int, *arguments: Any, **keywords: Any) -> None:
        with self._mode.reducer.liveness.waiting():
            stock(*arguments, **keywords)
        self._finished.add(chunk)
        if len(self._finished) == len(self._chunks):
            self._finished.clear()
            self._mode.finish_pass(self.fill, always=True)  # A stage may be frozen.


def _chunks_of(model: Any) -> list[Any]:
    return list(model) if isinstance(model, list | tuple) else [model]
