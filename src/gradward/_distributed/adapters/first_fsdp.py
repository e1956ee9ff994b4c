"""The adapter for `FullyShardedDataParallel`, under any sharding strategy."""

import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from gradward._base.fsdp_compat import FlatUnit, after_flat_backward, flat_units
from gradward._base.torch_compat import has_optimizer_in_backward
from gradward._distributed.adapters.flat import FlatAdapter, Fragment
from gradward._distributed.exchange import Exchange
from gradward._distributed.hooks import parameters_of, weakly
from gradward._distributed.job import ModelFacts
from gradward._distributed.refusals import parameter_problems


class FirstFSDPAdapter(FlatAdapter):
    """Gates each flat parameter's gradient once autograd has it, which is just before FSDP reduces it."""

    name, torch_parts = "the first FSDP", "first_fsdp"

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._model, self._units = model, [each for each in flat_units(model) if each.is_trained]

    @staticmethod
    def accepts(model: object) -> bool:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        return fsdp is not None and isinstance(model, fsdp.FullyShardedDataParallel)

    def exchange(self) -> Exchange | None:
        return Exchange(self._units[0].group, self._units[0].device) if self._units else None

    def problems(self) -> Iterator[str]:
        units, exchange = self._units, self.exchange()
        if exchange is None:
            yield "The model has no parameter that FSDP trains. Unfreeze some before you wrap it."
            return
        if any(each.ranks != exchange.size or each.has_slices for each in units):
            yield (
                "The first FSDP is covered only if all units reduce over the same ranks, without tensor "
                "parallel. Use fully_shard() for other meshes."
            )
        if any(each.has_hook for each in units):
            yield "The model has a communication hook, or is protected already. Call protect() once, alone."
        if any(map(has_optimizer_in_backward, self._model.parameters())):
            yield "An optimizer in the backward pass steps before the guard has judged. Use a plain one."
        yield from parameter_problems(self._model)

    def facts(self) -> ModelFacts:
        ours = {id(each) for unit in self._units for each in unit.parameters}
        return ModelFacts(
            module=self._model,
            parameters={name: each for name, each in self._model.named_parameters() if id(each) in ours},
            local_sizes={each.name: each.size for unit in self._units for each in unit.tensors},
            stack="fsdp1",
            flat=True,
        )

    def tensors(self) -> Iterable[object]:
        return (each for unit in self._units for each in unit.tensors)

    def fragments(self) -> Iterator[Fragment]:
        owners = {id(each): one for one in self._mode.hooks.optimizers for each in parameters_of(one)}
        for unit in self._units:
            for tensor, offset, master, part in unit.shards():
                if id(master) in owners:
                    yield Fragment(tensor, offset, owners[id(master)], master, part)

    def hook(self) -> None:
        self.watch_forward(self._model)
        after_flat_backward(self._model, functools.partial(self._mode.finish_pass, self.fill))
        for at, unit in enumerate(self._units):
            unit.parameter.register_post_accumulate_grad_hook(weakly(self._admit, at))

    def fill(self, value: float) -> None:
        for unit in self._units:
            if unit.parameter.grad is not None:
                unit.parameter.grad.fill_(value)

    def _admit(self, at: int) -> None:
        unit: FlatUnit = self._units[at]
        gradient: Any = unit.parameter.grad
        self._mode.note_gradient(at)
        if unit.reduces and gradient is not None:
            with unit.before_reduction(), torch.no_grad():
                self._mode.admit([self.run_of(gradient, [(each, each.start) for each in unit.tensors])])
