"""The adapter for a DeepSpeed engine, under ZeRO stages 0 to 3. DeepSpeed has no hook for its reductions."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradward._base.events import announce
from gradward._core import without_keys
from gradward._distributed.adapters.flat import FlatAdapter, Fragment, version_problems, wrap
from gradward._distributed.exchange import Exchange
from gradward._distributed.hooks import OuterOptimizer, parameters_of
from gradward._distributed.job import ModelFacts
from gradward._distributed.modes.base import NO_SAVED_STATE
from gradward._distributed.refusals import parameter_problems

TESTED = ("0.20",)
KEY = "gradward"  # In a checkpoint's client state.
_ZERO, _ZERO_3, _MASTERS = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer"
_FUSED, _UNFUSED = "FP16_Optimizer", "FP16_UnfusedOptimizer"
# Of `load_checkpoint`, in order. A script may have wrapped that in a function with another signature.
_LOAD_ARGUMENTS = (
    *("load_dir", "tag", "load_module_strict"),
    *("load_optimizer_states", "load_lr_scheduler_states", "load_module_only"),
)


class DeepSpeedAdapter(FlatAdapter):
    """Gates each bucket before DeepSpeed reduces it, and has the pass judged after the last."""

    name = "DeepSpeed"

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._engine, self._optimizer = engine, engine.optimizer
        self._kind = type(engine.optimizer).__name__
        self._dropped = self._overflowed = False  # Since the optimizer's last step.

    @staticmethod
    def accepts(model: object) -> bool:
        engines = sys.modules.get("deepspeed.runtime.engine")
        return engines is not None and isinstance(model, engines.DeepSpeedEngine)

    def exchange(self) -> Exchange:
        assert dist.group.WORLD is not None
        return Exchange(dist.group.WORLD, torch.device(self._engine.device))

    def optimizers(self, given: Sequence[Any]) -> Sequence[Any]:
        """The engine's own. A script may pass that, or any wrapper of it."""
        if self._kind not in (_ZERO, _ZERO_3, _MASTERS, _FUSED, _UNFUSED):
            return [self._optimizer]
        inner = [self._optimizer.optimizer]
        self._outer = OuterOptimizer(self._optimizer, inner, self.facts().parameters.values())
        return [self._outer]

    def problems(self) -> Iterator[str]:
        engine = self._engine
        if unknown := [*version_problems(self.name, sys.modules["deepspeed"].__version__, TESTED)]:
            yield from unknown
            return
        if "allreduce_gradients" in vars(engine):
            yield "The engine is protected already. Call protect() once."
        inner = getattr(engine, "basic_optimizer", None)
        offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
        settings = {
            f"DeepSpeed's {type(engine).__name__}": type(engine).__name__ != "DeepSpeedEngine",
            f"DeepSpeed's {self._kind}": self._outer is None and self._optimizer is not inner,
            "Tensor or sequence parallel": engine.dp_world_size != dist.get_world_size(),
            "A mixture of experts": engine.has_moe_layers,
            "An optimizer that reduces the gradients itself": not engine.enable_backward_allreduce,
            "Muon": any(getattr(each, "use_muon", False) for each in engine.module.parameters()),
            "deepcompile": engine.is_deepcompile_enabled(),
            "zenflow": engine.zenflow,
            "Offloading to NVMe": any(each is not None and each.device == "nvme" for each in offloads),
            "torch_autocast with float16": engine.torch_autocast_enabled()
            and engine.torch_autocast_dtype() == torch.float16,
        }
        for setting in itertools.compress(settings, settings.values()):
            yield f"{setting} is not covered. Under DeepSpeed, use plain ZeRO 0 to 3 without it."
        yield from parameter_problems(engine.module)

    def facts(self) -> ModelFacts:
        module = self._engine.module
        trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
        sizes = {name: getattr(each, "ds_numel", each.numel()) for name, each in trained.items()}
        return ModelFacts(module=module, parameters=trained, local_sizes=sizes, stack="deepspeed", flat=True)

    def fragments(self) -> Iterator[Fragment]:
        outer, inner = self._optimizer, self._engine.basic_optimizer
        if self._kind == _ZERO_3:
            for each in itertools.chain(*outer.fp16_groups):
                group, start, count = outer.grad_position[outer.get_param_id(each)]
                offset = min(dist.get_rank(each.ds_process_group) * count, each.ds_numel)
                part = slice(start, start + min(count, each.ds_numel - offset))
                yield Fragment(each, offset, inner, outer.fp32_partitioned_groups_flat[group], part)
        elif self._kind in (_ZERO, _MASTERS):
            for each in self._engine.module.parameters():
                if (mapping := getattr(each, "_hp_mapping", None)) is not None:
                    (master,) = inner.param_groups[mapping.param_group_index]["params"]
                    place = mapping.hp_fragment_address
                    part = slice(place.start, place.start + place.numel)
                    yield Fragment(each, mapping.lp_fragment_address.start, inner, master, part)
        elif self._kind == _FUSED:
            for group, master in zip(outer.fp16_groups, outer.fp32_groups_flat, strict=True):
                for each, stop in zip(group, itertools.accumulate(map(torch.numel, group)), strict=True):
                    yield Fragment(each, 0, inner, master, slice(stop - each.numel(), stop))
        else:
            halves = itertools.chain(*outer.fp16_groups) if self._kind == _UNFUSED else parameters_of(inner)
            for each, master in zip(halves, parameters_of(inner), strict=True):
                yield Fragment(each, 0, inner, master, slice(0, each.numel()))

    def hook(self) -> None:
        engine, outer = self._engine, self._optimizer
        self.watch_forward(engine.module)
        for name in "allreduce_gradients", *(f"_flush_coalesced_reduction_zero{each}" for each in (12, 3)):
            wrap(engine, name, self._finish)
        wrap(engine, "allreduce_bucket", self._reduce_whole)
        wrap(engine, "save_checkpoint", self._save)
        wrap(engine, "load_checkpoint", self._load)
        if self._kind == _ZERO:
            wrap(outer, "reduce_ipg_grads", self._reduce_buckets)
        if self._kind == _ZERO_3:
            wrap(outer, f"_{_ZERO_3}__avg_scatter_grads", self._reduce_parameters)
            wrap(outer, f"_{_ZERO_3}__avg_scatter_contiguous_grads", self._reduce_buffer)
        if self._kind in (_ZERO, _ZERO_3):
            wrap(outer, "has_overflow", self._has_overflow)
        if self._outer is not None:
            wrap(outer, "step", self._step)
        if engine.fp16_enabled():
            self._mode.hooks.scale.source = lambda: torch.full(
                (), engine._get_optimizer_loss_scale(), device=engine.device
            )

    def fill(self, value: float) -> None:
        if self._kind in (_ZERO, _ZERO_3):  # They keep their sums in many places, so this waits for the step.
            self._overflowed |= value != 0
            self._dropped = True
        else:
            for _, gradient in self._whole_gradients():
                gradient.fill_(value)

    def _whole_gradients(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if self._kind == _MASTERS:
            groups = self._optimizer.bf16_groups, self._optimizer.fp32_groups_gradients
            return zip(*(itertools.chain(*each) for each in groups), strict=True)
        return ((each, each.grad) for each in self._engine.module.parameters() if each.grad is not None)

    def _reduce_whole(self, stock: Callable[..., Any], bucket: Any, *more: Any, **keywords: Any) -> Any:
        """Stage 0, and stage 1 with sums in float32. DeepSpeed does not copy a bucket of one tensor again."""
        owners = {gradient.data_ptr(): each for each, gradient in self._whole_gradients()}
        starts = itertools.accumulate(map(torch.numel, bucket), initial=0)
        places = [(owners[each.data_ptr()], start) for each, start in zip(bucket, starts, strict=False)]
        with self._mode.reducing([self.run_of(flat := self._engine.flatten(bucket), places)]):
            return stock([flat], *more, **keywords)

    def _reduce_buckets(self, stock: Callable[..., None], comm_dtype: torch.dtype | None = None) -> None:
        """Stages 1 and 2."""
        outer = self._optimizer
        buckets = [each for dtype, each in outer.ipg_buckets.items() if comm_dtype in (None, dtype)]
        parameters = [outer.bit16_groups[group][at] for each in buckets for group, at, _ in each.params]
        overlaps = outer.overlap_comm and outer.reduction_stream is not None
        for stream in (stream for each in buckets for stream in each.copy_streams):
            torch.accelerator.current_stream().wait_stream(stream)
        for event in (event for each in buckets for event in each.ready_events.values()):
            event.wait()
        with self._mode.reducing(self.runs_of((p, outer.get_gradient_for_reduction(p)) for p in parameters)):
            if overlaps:
                outer.reduction_stream.wait_stream(torch.accelerator.current_stream())
            stock(comm_dtype)

    def _reduce_parameters(self, stock: Callable[..., Any], parameters: Any, dtype: torch.dtype) -> Any:
        """Stage 3."""
        with self._mode.reducing(self.runs_of((each, each.grad) for each in parameters)):
            return stock(parameters, dtype)

    def _reduce_buffer(self, stock: Callable[..., Any], buffer: torch.Tensor, dtype: torch.dtype) -> Any:
        """Stage 3 without `reduce_scatter`."""
        parameters = self._optimizer.ipg_buckets[dtype].params
        return self._reduce_parameters(lambda *_: stock(buffer, dtype), parameters, dtype)

    def _finish(self, stock: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        stock(*arguments, **keywords)
        self._mode.finish_pass(self.fill)

    def _has_overflow(self, stock: Callable[..., bool], *arguments: Any, **keywords: Any) -> bool:
        """The gate has kept the overflow from DeepSpeed, which must still lower its loss scale."""
        return stock(*arguments, **keywords) or self._overflowed

    def _step(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        hooks = self._mode.hooks
        if self._overflowed and not hooks.has_unguarded_gradients and hooks.refusal is None:
            hooks.note_update(skipped=True)  # Later micro-batches may have been sound.
        handle = register_optimizer_step_pre_hook(_zero_gradients) if self._dropped else None
        try:
            result = stock(*arguments, **keywords)
        finally:
            if handle is not None:
                handle.remove()
        self._dropped = self._overflowed = False
        return result

    def _save(
        self,
        stock: Callable[..., Any],
        save_dir: Any,
        tag: Any = None,
        client_state: Any = (),
        *more: Any,
        **keywords: Any,
    ) -> Any:
        state = {**dict(client_state), KEY: without_keys(self._mode.state_dict())}
        return stock(save_dir, tag, state, *more, **keywords)

    def _load(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        path, client_state = stock(*arguments, **keywords)
        state = client_state and client_state.pop(KEY, None)
        given = dict(zip(_LOAD_ARGUMENTS, arguments, strict=False)) | keywords
        whole = given.get("load_optimizer_states", True) and not given.get("load_module_only")
        if path is not None and whole and not self._mode.in_trainer:
            self._mode.load_state_dict(state) if state else announce(NO_SAVED_STATE)
        return path, client_state


def _zero_gradients(optimizer: Optimizer, *_: object) -> None:
    if not isinstance(optimizer, OuterOptimizer):
        for each in parameters_of(optimizer):
            if each.grad is not None:
                each.grad.zero_()
