"""Accelerate: `prepare()` returns the wrapped model, so only its configuration needs a look."""

import os
from collections.abc import Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from gradward._distributed import JobGuard, Request, protect_job
from gradward._distributed.adapters.trainers import preflight
from gradward._distributed.adapters.trainers.attaching import package_of
from gradward._distributed.preflight import ddp_problems, foreign_problems, parameter_problems


def state_behind(optimizer: Any) -> Any:
    """The state of the Accelerator that prepared an optimizer, or None."""
    prepared = (
        each for each in _listed(optimizer) if package_of(each, "AcceleratedOptimizer") == "accelerate"
    )
    return next((each.accelerator_state for each in prepared), None)


def protect(model: Any, optimizer: Any, request: Request, state: Any) -> JobGuard:
    n, fix = state.num_processes, "On CPUs, use Accelerator(cpu=True)."
    if found := [*problems(state), *preflight.apart_problems(n, fix)]:
        preflight.refuse([*found, *_model_problems(model, _listed(optimizer), found)], request, n)
    return protect_job(model, optimizer, request, alone=n == 1)


def problems(state: Any) -> Iterator[str]:
    """`accelerate launch` hands its configuration over in the environment."""
    kind = state.distributed_type
    if kind == "DEEPSPEED" or _is_set("ACCELERATE_USE_DEEPSPEED"):
        yield preflight.DEEPSPEED
    if kind == "MEGATRON_LM" or _is_set("ACCELERATE_USE_MEGATRON_LM"):
        yield preflight.MEGATRON
    if (plugin := getattr(state, "fsdp_plugin", None)) is not None:
        if plugin.fsdp_version == 1:
            yield preflight.FIRST_FSDP
    elif _is_set("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION") == "1":
        yield preflight.FIRST_FSDP


def _model_problems(model: Any, optimizers: list[Any], found: list[str]) -> Iterator[str]:
    """What `protect_job` would go on to say, less the frameworks that are named already."""
    said = {problem.split()[0] for problem in found}
    yield from (each for each in foreign_problems(model, optimizers) if each.split()[0] not in said)
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, DistributedDataParallel):
        yield from ddp_problems(model)
        yield from parameter_problems(model.module)


def _listed(optimizer: Any) -> list[Any]:
    return list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"
