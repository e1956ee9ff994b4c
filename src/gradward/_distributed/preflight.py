"""Finds, before any step, everything in a job that the guard could not cover."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradward._base.errors import ConfigError
from gradward._base.text import listed
from gradward._core.aggregation.aggregate import DTYPES
from gradward._core.privacy import OPACUS_REFUSAL
from gradward._distributed.optimizer_hooks import held, innermost

_FOREIGN = {
    "deepspeed": "DeepSpeed reduces gradients by itself, and has no hook. Use DDP or FSDP2.",
    "megatron": "Megatron reduces gradients by itself, and has no hook. Use DDP or FSDP2.",
    "opacus": OPACUS_REFUSAL,
}


def refusal(problems: Sequence[str]) -> ConfigError:
    return ConfigError(
        problems[0] if len(problems) == 1 else "\n- ".join(["Cannot protect this job:", *problems])
    )


def reduced_parameters(model: DistributedDataParallel) -> dict[str, torch.Tensor]:
    """The parameters whose gradients DDP reduces, in the order of a row."""
    # The reducer keeps what was trainable when the model was wrapped, whatever was frozen since.
    buckets = model.reducer._get_zeros_like_grad_buckets()
    kept = {id(parameter) for bucket in buckets for parameter in bucket.parameters()}
    return {name: parameter for name, parameter in model.module.named_parameters() if id(parameter) in kept}


def foreign_problems(model: object, optimizers: Sequence[object]) -> list[str]:
    """Frameworks are known by their classes' modules, so that none has to be installed."""
    parts = [model, *optimizers, *(getattr(optimizer, "optimizer", None) for optimizer in optimizers)]
    packages = {kind.__module__.partition(".")[0] for part in parts for kind in type(part).__mro__}
    return [problem for package, problem in _FOREIGN.items() if package in packages]


def unwrapped_problem(model: object) -> str:
    kind = type(model).__name__
    if kind == "FullyShardedDataParallel":
        return "The first FSDP cannot be protected. Shard the model with fully_shard(), which is FSDP2."
    return (
        f"protect() takes an FSDP2 root or a DistributedDataParallel model, not {kind}. Start the script "
        "with torchrun, wrap the model, and pass the wrapper. For rows of your own, use gradward.Guard."
    )


def optimizer_problems(model: object, optimizers: Sequence[object]) -> Iterator[str]:
    if not optimizers:
        yield "The second argument must be the torch optimizer, or a list of them."
    ours = set(map(id, model.parameters())) if isinstance(model, nn.Module) else set()
    for optimizer in map(innermost, optimizers):
        if not isinstance(optimizer, torch.optim.Optimizer):
            yield f"The second argument must be the torch optimizer, not {type(optimizer).__name__}."
        elif not hasattr(optimizer, "_optimizer_step_pre_hooks"):
            yield f"{type(optimizer).__name__} takes no step hooks. Pass the torch optimizer that it wraps."
        elif ours and ours.isdisjoint(map(id, held(optimizer))):
            yield "The optimizer holds none of this model's parameters. Pass the one that trains it."


def ddp_problems(model: DistributedDataParallel) -> Iterator[str]:
    if model.logger is not None and model._get_ddp_logging_data().get("comm_hook"):
        yield "The model already has a communication hook, and DDP allows one. Call protect() once, alone."
    if hasattr(model, "buffer_hook"):
        yield "The model already has a hook for its buffers, which the guard combines. Remove it."
    for flag in "skip_all_reduce_unused_params", "_delay_all_reduce_params", "_use_python_reducer":
        if getattr(model, flag, None):
            yield f"DDP's {flag.lstrip('_')} takes gradients past the guard. Turn it off."
    if any(hasattr(parameter, "_in_backward_optimizers") for parameter in model.parameters()):
        yield "An optimizer in the backward pass steps before the guard has judged. Use a plain one."
    if len({parameter.device for parameter in model.parameters() if parameter.requires_grad}) > 1:
        yield "The model spans several devices. Give each rank one device."


def parameter_problems(module: nn.Module) -> Iterator[str]:
    sparse = [
        f"{name}.weight".lstrip(".")
        for name, table in module.named_modules()
        if isinstance(table, nn.Embedding | nn.EmbeddingBag) and table.sparse and table.weight.requires_grad
    ]
    if sparse:
        yield f"Sparse gradients cannot be aggregated: {listed(sparse)}. Use sparse=False."
    if odd := [
        name for name, value in module.named_parameters() if value.requires_grad and value.dtype not in DTYPES
    ]:
        yield f"Only float32, float64, bfloat16 and float16 can be aggregated, unlike {listed(odd)}."
