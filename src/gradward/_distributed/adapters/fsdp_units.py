"""What gradward needs to know of FSDP2's insides, in one place."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

from gradward._base.text import listed


@dataclass(frozen=True)
class Unit:
    """Parameters that FSDP gathers and reduces together."""

    name: str
    module: Any
    group: Any

    @property
    def process_group(self) -> dist.ProcessGroup:
        group: dist.ProcessGroup = self.group._reduce_scatter_process_group
        return group

    @property
    def is_one_dimensional(self) -> bool:
        meshes = [each.sharded_param.device_mesh for each in self.group.fsdp_params]
        return all(mesh.ndim == 1 for mesh in meshes) and self.group.mesh_info.shard_mesh_dim is not None

    def divisors(self, dtype: torch.dtype) -> tuple[float, float, float]:
        """What FSDP divides the gradients by before the reduction, after it, and in all."""
        group = self.group
        factor, force = group.gradient_divide_factor, group.force_sum_reduction_for_comms
        before, after, *_ = _fsdp_collectives._get_gradient_divide_factors(
            self.process_group, None, dtype, group.device.type, factor, force
        )
        return before or 1, after or 1, factor or self.process_group.size()


def states(model: nn.Module) -> list[Any]:
    found = (module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule))
    return list({id(state): state for state in found}.values())


def find_units(model: nn.Module) -> list[Unit]:
    units: dict[int, Unit] = {}
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # After a forward pass, the root still has whole parameters in place.
            state: Any = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            units |= {id(group): Unit(name or "the root", module, group) for group in groups if group}
    return list(units.values())


def sharded_parameters(model: nn.Module, units: list[Unit]) -> dict[str, torch.Tensor]:
    managed = {id(each.sharded_param) for unit in units for each in unit.group.fsdp_params}
    return {name: parameter for name, parameter in model.named_parameters() if id(parameter) in managed}


def problems(model: nn.Module, units: list[Unit]) -> list[str]:
    found = []
    if not all(unit.is_one_dimensional for unit in units):
        found.append(
            "HSDP and other meshes with a second axis reduce along it past the guard. Shard over a "
            "one-dimensional mesh."
        )
    elif len({unit.process_group for unit in units}) > 1 or len(units) > len({id(u.module) for u in units}):
        found.append(
            "The parameters are sharded over different meshes. Give every fully_shard() the same one."
        )
    hooked = [
        unit.name
        for unit in units
        if unit.group._all_reduce_hook is not None
        or type(unit.group._reduce_scatter_comm).__module__ != _fsdp_collectives.__name__
    ]
    if hooked:
        found.append(
            f"Another reduction or hook is already set on {listed(hooked)}. Call protect() once, and alone."
        )
    parameters = sharded_parameters(model, units)
    if early := [name for name, parameter in parameters.items() if parameter._post_accumulate_grad_hooks]:
        found.append(
            f"Gradient hooks on {listed(early)} would run before the guard has made the update, as an "
            "optimizer in the backward pass does. Remove them."
        )
    return found
