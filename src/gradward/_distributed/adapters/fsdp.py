"""The adapter for FSDP2 and HSDP, which it hooks into around each unit's reduction."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradward._base.errors import ConfigError
from gradward._base.fsdp_compat import FSDPBackward, FSDPUnit, context_axes, fsdp_units, is_fsdp2
from gradward._base.text import listed
from gradward._base.torch_compat import count_gradient_hooks
from gradward._distributed.adapters.base import Adapter
from gradward._distributed.exchange import Exchange
from gradward._distributed.hooks import eager
from gradward._distributed.in_flight import Probe
from gradward._distributed.job import ModelFacts
from gradward._distributed.mesh import Mesh
from gradward._distributed.modes.base import JobMode
from gradward._distributed.modes.sharded import Shard, ShardedMode, Unit
from gradward._distributed.refusals import parameter_problems


class FSDPAdapter(Adapter):
    """Hands each unit's gradients to the sharded mode, and tells it when a backward pass begins and ends."""

    torch_parts = "fsdp"
    _mode: ShardedMode
    _backward: FSDPBackward
    _scattered: Probe  # Whether the device is through the latest reduce-scatter.

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._model, self._units = model, fsdp_units(model)
        self._sizes = {key: size for unit in self._units for key, size in unit.sizes.items()}
        self._shards: dict[int, Shard] = {}  # By the parameter's id.
        self._next: list[int] = []  # The ids of those in the buffer that FSDP is about to reduce,
        self._input: torch.Tensor | None = None  # and that buffer, if there is no reduce-scatter to pass it.

    @staticmethod
    def accepts(model: object) -> bool:
        return is_fsdp2(model)

    def exchange(self) -> Exchange | None:
        if (mesh := self.mesh()) is None:
            return None
        group = self._widest.shard_group or self._widest.replica_group
        assert group is not None
        assert dist.group.WORLD is not None
        spans = len(mesh.data) > group.size() or mesh.grid.shape[1] > 1
        return Exchange(dist.group.WORLD if spans and mesh.spans_job else group, self._widest.device)

    @property
    def _widest(self) -> FSDPUnit:
        """A unit that is reduced over all of the data, unlike an expert."""
        return max(self._units, key=lambda unit: len(unit.ranks))

    def mesh(self) -> Mesh | None:
        if not self._units:
            return None
        data, tensor = set(self._widest.ranks), set[int]()
        shared = [axis for axis in context_axes() if axis <= data]
        for unit in self._units:
            for axis in (each for each in unit.axes if not each <= set(unit.ranks)):
                if len(axis & data) > 1:  # The experts', which may take in the tensor axis too.
                    shared.append(axis & data)
                else:
                    tensor |= axis
        return Mesh.of(data, tensor, (), shared)

    def problems(self) -> Iterator[str]:
        units, exchange = self._units, self.exchange()
        if (mesh := self.mesh()) is None or exchange is None:
            yield from super().problems()
        elif (mesh.grid.size > exchange.size or mesh.grid.shape[1] > 1) and not mesh.spans_job:
            yield (
                "A mesh of several axes must span all of the job's ranks, as init_device_mesh() lays them "
                "out. Under pipeline parallel, pass the schedule to protect()."
            )
        elif not all(self._fits(unit, mesh) for unit in units):
            yield (
                "The parameters are sharded over different meshes. Give every fully_shard() the same one, "
                "less the expert axis for experts that are DTensors along it."
            )
        if hooked := [unit.name for unit in units if unit.has_custom_reduction]:
            yield (
                f"Another reduction or hook is already set on {listed(hooked)}. Call protect() once, and "
                "alone."
            )
        if early := [name for name, each in self.facts().parameters.items() if count_gradient_hooks(each)]:
            yield (
                f"Gradient hooks on {listed(early)} would run before the guard has judged the step, as an "
                "optimizer in the backward pass does. Remove them."
            )
        yield from parameter_problems(self._model)

    def _fits(self, unit: FSDPUnit, mesh: Mesh) -> bool:
        """Whether it is reduced over all replicas, and has its copies where all other units have them."""
        widest = self._widest
        copies = (
            each.replica_group and dist.get_process_group_ranks(each.replica_group) for each in (unit, widest)
        )
        return next(copies) == next(copies) and set(mesh.data) <= set(unit.ranks) <= set(widest.ranks)

    def features(self) -> dict[str, str]:
        features = {**super().features(), "fsdp": "FSDP2"}
        if (mesh := self.mesh()) and mesh.grid.shape[1] > 1:
            features["mesh"] = "tensor parallel" if len(mesh.tensor) > 1 else "context or expert parallel"
        elif any(unit.replica_group for unit in self._units):
            features["mesh"] = "HSDP or replicate()"
        return features

    def facts(self) -> ModelFacts:
        shards = self._widest.shard_group if self._units else None
        parameters: dict[str, torch.Tensor] = {
            name: each for name, each in self._model.named_parameters() if id(each) in self._sizes
        }
        return ModelFacts(
            module=self._model,
            parameters=parameters,
            local_sizes={name: self._sizes[id(each)][0] for name, each in parameters.items()},
            stack="fsdp",
            shards=shards.size() if shards else 1,
            shard=shards.rank() if shards else 0,
            gaps=(
                "Each rank's shard of the weights, and its buffers, which are not compared with any other's.",
            ),
        )

    def attach(self, mode: JobMode) -> None:
        if not isinstance(mode, ShardedMode):
            return
        self._mode, replica = mode, mode.job.replica
        first, before = (replica.first_column, replica.first_tensor) if replica else (0, 0)
        rows = {key: unit.shard for unit in self._units for key in unit.sizes}
        for position, parameter in enumerate(mode.job.model.parameters.values(), before):
            size, padded = self._sizes[id(parameter)]
            start = min(rows[id(parameter)] * padded, size)
            self._shards[id(parameter)] = Shard(
                parameter, position, first + start, min(padded, size - start), padded
            )
            mode.first_columns[id(parameter)], first = first + start, first + size
        for unit in self._units:
            reduce_scatter, all_gather = unit.collectives
            reduce = functools.partial(self._reduce_scatter, unit)
            unit.around_reduction(self._reduce_unit)
            ours = _Collective(reduce_scatter, reduce)
            if unit.skips_reduce_scatter:
                ours.allocate = functools.partial(self._allocate, unit, reduce_scatter.allocate)
            hook = None if unit.replica_group is None else self._note_all_reduce
            unit.replace_collectives(ours, _Collective(all_gather, self._all_gather), hook)
        self._backward = FSDPBackward(self._model, self._reach_unit, self._finish)
        for root in [self._model] if is_fsdp2(self._model) else self._model.children():
            root.register_forward_pre_hook(self._note_inputs, with_kwargs=True)

    @eager
    def _note_inputs(self, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._mode.reducer.batches.note_inputs(arguments, keywords)

    def _reduce_unit(self, stock: Callable[[], None], parameters: list[int]) -> None:
        self._next, self._input = parameters, None
        with self._mode.reducer.liveness.waiting() if parameters else contextlib.nullcontext():
            stock()
        if self._next:  # The script has set another reduce-scatter since.
            self._mode.bypassed = True

    def _reach_unit(self, first: bool) -> None:
        if first:
            self._mode.begin_pass()
        self._mode.reducer.look_for_collectives()

    def _all_gather(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with self._mode.reducer.liveness.waiting():
            return self._mode.exchange.in_flight.launch(lambda: stock(*arguments, **keywords))

    def _reduce_scatter(
        self,
        unit: FSDPUnit,
        stock: Callable[..., Any],
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        **rest: Any,
    ) -> None:
        reduce = functools.partial(stock, output_tensor=output_tensor, input_tensor=input_tensor, **rest)
        self._hand_over(unit, input_tensor, output_tensor, unit.divisors(input_tensor.dtype), reduce)

    def _allocate(self, unit: FSDPUnit, stock: Callable[..., torch.Tensor], *size: Any, **kind: Any) -> Any:
        """With one shard FSDP calls no reduce-scatter. It asks for the output once the input is filled."""
        output = stock(*size, **kind)
        if self._input is None:
            self._input = output
        else:
            gradients, self._input = self._input, None
            self._hand_over(unit, gradients, output, (1, *unit.divisors(output.dtype)[1:]), lambda: None)
        return output

    def _hand_over(
        self,
        unit: FSDPUnit,
        gradients: torch.Tensor,
        result: torch.Tensor,
        divisors: tuple[float, float, float],
        reduce: Callable[[], object],
    ) -> None:
        if not self._backward.has_root:
            raise ConfigError("protect() was given a part of a larger FSDP2 model. Pass it the root.")
        if unit.skips_replicas:
            raise ConfigError(
                "set_requires_all_reduce(False) is not covered. Accumulate with "
                "set_requires_gradient_sync(False), or reduce in every backward pass."
            )
        shards, self._next = [self._shards[each] for each in self._next if each in self._shards], []
        if sum(shard.padded for shard in shards) != len(result):
            raise ConfigError(
                "The model's parameters were replaced after protect(). Call it after loading them."
            )
        (before, after, in_all), later = divisors, self._later_divisor()
        with torch.no_grad():
            self._mode.reduce_scatter(
                Unit(shards, gradients, result, unit.shard, (before / later, after, in_all / later), reduce)
            )
            if unit.replica_group is None:
                self._mode.note_result(result)
            else:
                self._scattered = self._mode.exchange.in_flight.mark()

    def _later_divisor(self) -> float:
        """What the reduced gradients will be divided by before the script sees them."""
        return 1

    @torch.no_grad()
    def _note_all_reduce(self, result: torch.Tensor) -> None:
        self._mode.exchange.in_flight.add(self._scattered)
        self._mode.note_result(result)

    @eager
    def _finish(self, stock: Callable[[], None]) -> None:
        self._mode.finish_pass(functools.partial(self._wait_for_reductions, stock))

    def _wait_for_reductions(self, stock: Callable[[], None]) -> None:
        stock()
        for unit in self._units:
            unit.wait_for_reduction()


class _Collective:
    """One of FSDP's collectives, replaced by a function that gets the stock one as its first argument."""

    def __init__(self, stock: Any, function: Callable[..., Any]) -> None:
        self.allocate, self._call = stock.allocate, functools.partial(function, stock)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(*arguments, **keywords)
