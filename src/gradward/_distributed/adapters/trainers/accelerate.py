"""Accelerate: `prepare()` returns the wrapped model, so only its configuration needs a look."""

import os
from collections.abc import Iterator
from typing import Any

from gradward._base.torch_compat import uncompiled
from gradward._distributed.adapters.ddp import DDPAdapter
from gradward._distributed.adapters.trainers import preflight
from gradward._distributed.adapters.trainers.callbacks import package_of
from gradward._distributed.job_guard import JobGuard
from gradward._distributed.modes.base import JobMode
from gradward._distributed.options import JobOptions
from gradward._distributed.set_up import set_up_job


def state_behind(optimizers: list[Any]) -> Any:
    """The state of the Accelerator that prepared an optimizer, or None."""
    prepared = (each for each in optimizers if package_of(each, "AcceleratedOptimizer") == "accelerate")
    return next((each.accelerator_state for each in prepared), None)


def protect(model: Any, optimizers: list[Any], options: JobOptions, state: Any) -> JobGuard[JobMode]:
    n, fix = state.num_processes, "On CPUs, use Accelerator(cpu=True)."
    if found := [*problems(state), *preflight.apart_problems(n, fix)]:
        preflight.refuse([*found, *_model_problems(model)], options, n)
    return set_up_job(model, optimizers, options=options, alone=n == 1)


def problems(state: Any) -> Iterator[str]:
    """`accelerate launch` hands its configuration over in the environment."""
    configured = os.environ.get("ACCELERATE_USE_MEGATRON_LM", "").lower() == "true"
    if state.distributed_type == "MEGATRON_LM" or configured:
        yield preflight.MEGATRON


def _model_problems(model: Any) -> Iterator[str]:
    """What `set_up_job` would go on to say."""
    if DDPAdapter.accepts(model := uncompiled(model)):
        yield from DDPAdapter(model).problems()
