"""The uses of the private parts of both FSDPs and of pipelines. `check_torch` lists them."""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradward._base.torch_compat import FSDP2, call_after_backward, count_gradient_hooks, patch

# FSDP2


def is_fsdp2(module: object) -> bool:
    """Without importing FSDP, which is slow."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule) and isinstance(module, nn.Module)


@dataclass(frozen=True)
class FSDPUnit:
    """Parameters that FSDP2 gathers and reduces together."""

    name: str
    _group: Any

    @property
    def shard_group(self) -> dist.ProcessGroup | None:
        """The ranks that share each parameter out. Under `replicate()` there are none."""
        sharded = self._group.mesh_info.shard_mesh_dim is not None
        return self._group._reduce_scatter_process_group if sharded else None

    @property
    def shard(self) -> int:
        return self.shard_group.rank() if self.shard_group else 0

    @property
    def replica_group(self) -> dist.ProcessGroup | None:
        """The ranks that hold the same shards, under HSDP or `replicate()`."""
        replicated = self._group.mesh_info.replicate_mesh_dim is not None
        return self._group._all_reduce_process_group if replicated else None

    @property
    def ranks(self) -> tuple[int, ...]:
        """All whose gradients are averaged, along both of those axes."""
        return tuple(sorted(self._group.mesh_info.mesh.mesh.flatten().tolist()))

    @property
    def skips_reduce_scatter(self) -> bool:
        """With only one shard, torch copies the gradients instead. Its older releases do not."""
        reduce = inspect.unwrap(sys.modules[f"{FSDP2}._fsdp_collectives"].foreach_reduce)
        return (
            self.shard_group is None or self.shard_group.size() == 1
        ) and "copy_" in reduce.__code__.co_names

    @property
    def skips_replicas(self) -> bool:
        return self.replica_group is not None and not self._group.all_reduce_grads

    @property
    def device(self) -> torch.device:
        return torch.device(self._group.device)

    @property
    def sizes(self) -> dict[int, tuple[int, int]]:
        """By the id of each sharded parameter: the values that FSDP shares out, and one rank's, padded."""
        return {
            id(each.sharded_param): (each._orig_size.numel(), each.padded_sharded_param_size.numel())
            for each in self._group.fsdp_params
        }

    @property
    def axes(self) -> list[set[int]]:
        """The ranks along each axis of its parameters' meshes, such as that of tensor parallel."""
        meshes = {each.sharded_param.device_mesh for each in self._group.fsdp_params}
        return [
            set(dist.get_process_group_ranks(group)) for each in meshes for group in each.get_all_groups()
        ]

    @property
    def has_custom_reduction(self) -> bool:
        stock = type(self._group._reduce_scatter_comm).__module__ == f"{FSDP2}._fsdp_collectives"
        return self._group._all_reduce_hook is not None or not stock

    @property
    def collectives(self) -> tuple[Any, Any]:
        """The reduce-scatter and the all-gather that are in force."""
        return self._group._reduce_scatter_comm, self._group._all_gather_comm

    def replace_collectives(self, reduce_scatter: Any, all_gather: Any, after_all_reduce: Any) -> None:
        """torch's public setters refuse a module with several units, such as a layer with its experts."""
        group = self._group
        group._reduce_scatter_comm, group._all_gather_comm = reduce_scatter, all_gather
        group._all_reduce_hook = after_all_reduce

    def divisors(self, dtype: torch.dtype) -> tuple[float, float, float]:
        """What FSDP divides the gradients by before the reduction, after it, and in all."""
        group, divide = self._group, sys.modules[f"{FSDP2}._fsdp_collectives"]._get_gradient_divide_factors
        factor, force = group.gradient_divide_factor, group.force_sum_reduction_for_comms
        shards, kind = self.shard_group, group.device.type
        before, after, *_ = divide(shards, self.replica_group, dtype, kind, factor, force)
        if factor and self.skips_reduce_scatter:  # It then divides in its place.
            factor *= (before or 1) * (after or 1)
        return before or 1, after or 1, factor or len(self.ranks)

    def around_reduction(self, function: Callable[[Callable[[], None], list[int]], None]) -> None:
        """`function` gets FSDP's step that reduces the unit, and the ids of the parameters in its buffer."""

        def post_backward(stock: Callable[..., None], *unused: Any) -> None:
            group = self._group
            with_zeros = getattr(group, "reduce_scatter_unused_params", False)
            reduced = [
                id(each.sharded_param)
                for each in group.fsdp_params
                if group.reduce_grads
                and (whole := getattr(each, "_unsharded_param", None)) is not None
                and (
                    each.unsharded_accumulated_grad is not None
                    or whole.grad is not None
                    or (with_zeros and whole.requires_grad)
                )
            ]
            function(functools.partial(stock, *unused), reduced)

        patch(self._group, "post_backward", torch.compiler.disable(post_backward))

    def wait_for_reduction(self) -> None:
        self._group._wait_for_post_backward()


def fsdp_units(model: nn.Module) -> list[FSDPUnit]:
    units: dict[int, FSDPUnit] = {}
    module: Any
    for name, module in model.named_modules():
        if is_fsdp2(module):
            module.reshard()  # After a forward pass, the root still has whole parameters in place.
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            units |= {id(group): FSDPUnit(name or "the root", group) for group in groups if group}
    return list(units.values())


def context_axes() -> list[set[int]]:
    """The ranks along each mesh axis named `cp`. FSDP's own mesh has that folded into its shards."""
    groups = (each for each in dist.distributed_c10d._world.pg_map if each.group_desc == "mesh_cp")
    return [set(dist.get_process_group_ranks(each)) for each in groups]


def stages_of(schedule: Any) -> list[Any]:
    """A pipeline schedule's, on this rank."""
    return list(getattr(schedule, "_stages", None) or [schedule._stage])


def runs_backward(schedule: Any) -> bool:
    """False without a loss function, and during `eval()`."""
    return bool(schedule._has_backward)


def gradient_divisor(schedule: Any) -> int:
    return int(schedule._n_microbatches) if schedule.scale_grads else 1


class FSDPBackward:
    """Hooks at the start and the end of FSDP2's backward pass, which has no public ones."""

    def __init__(
        self, model: nn.Module, on_unit: Callable[[bool], None], around_end: Callable[[Any], None]
    ) -> None:
        """`on_unit` is told whether a unit is the pass's first. `around_end` gets FSDP's own last step."""
        modules: Sequence[Any] = [module for module in model.modules() if is_fsdp2(module)]
        states = [module._get_fsdp_state() for module in modules]
        self._states = list({id(state): state for state in states}.values())
        self._on_unit = on_unit
        for state in self._states:
            begin = functools.partial(torch.compiler.disable(self._begin), state)
            patch(state, "_register_root_post_backward_final_callback", begin)
            patch(state, "_root_post_backward_final_callback", around_end)

    @property
    def has_root(self) -> bool:
        """False if the model is only a part of a larger sharded one. It is known after a forward pass."""
        return any(state._is_root for state in self._states)

    def _begin(self, state: Any, stock: Callable[[], None]) -> None:
        self._on_unit(not state._state_ctx.post_backward_final_callback_queued)
        stock()


# The first FSDP


@dataclass(frozen=True, eq=False)
class FlatTensor:
    """One of the model's tensors, within a flat parameter."""

    name: str
    start: int
    size: int


class FlatUnit:
    """The parameters that one `FullyShardedDataParallel` has flattened, and reduces together."""

    def __init__(self, path: str, module: Any) -> None:
        self._module, flat = module, module._handle.flat_param
        self.parameter: torch.Tensor = flat
        starts = itertools.accumulate(flat._numels_with_padding, initial=0)
        parts = zip(starts, flat._numels_with_padding, flat._is_padding_mask, strict=False)
        places = ((start, size) for start, size, padding in parts if not padding)
        names = (f"{path}.{name}".replace("_fsdp_wrapped_module.", "").lstrip(".") for name in flat._fqns)
        self.tensors = [FlatTensor(name, *place) for name, place in zip(names, places, strict=True)]
        self.parameters: list[torch.Tensor] = list(flat._params or [flat])  # Those that an optimizer takes.
        self.is_trained = any(each.requires_grad for each in self.parameters)
        self.device = torch.device(module.compute_device)
        self.has_hook = module._comm_hook is not None or count_gradient_hooks(flat) > 0
        self.has_slices = any(each is not None for each in flat._param_extensions)
        replicas = getattr(module, "_inter_node_pg", None)
        self.ranks: int = module.process_group.size() * (replicas.size() if replicas else 1)
        self.group: Any = dist.group.WORLD if replicas else module.process_group

    @property
    def reduces(self) -> bool:
        """False under `no_sync()`."""
        return bool(self._module._sync_gradients)

    def shards(self) -> Iterator[tuple[FlatTensor, int, torch.Tensor, slice]]:
        """This rank's part of each tensor: where it starts in that, and where the optimizer finds it."""
        whole = self.parameters[0] is self.parameter
        for at, place in enumerate(self._module._handle.flat_param._shard_param_infos):
            if place.in_shard:
                start = place.offset_in_shard if whole else 0
                master, part = self.parameters[0 if whole else at], slice(start, start + place.numel_in_shard)
                yield self.tensors[at], place.intra_param_start_idx, master, part

    @contextlib.contextmanager
    def before_reduction(self) -> Iterator[None]:
        """Queue work on the stream of the reductions, where the backward pass does not wait for it."""
        devices, stream = self._module._device_handle, self._module._post_backward_stream
        stream.wait_stream(devices.current_stream())
        with devices.stream(stream):
            yield


def flat_units(model: nn.Module) -> list[FlatUnit]:
    kind = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel
    wrappers = ((path, each) for path, each in model.named_modules() if isinstance(each, kind))
    return [FlatUnit(path, each) for path, each in wrappers if each._handle]


def after_flat_backward(root: Any, callback: Callable[[], None]) -> None:
    """Once FSDP has ended each backward pass. A reentrant checkpoint's inner passes do not count."""

    def next_iter(stock: Callable[[], None]) -> None:
        stock()
        call_after_backward(callback)

    patch(root._exec_order_data, "next_iter", next_iter)
