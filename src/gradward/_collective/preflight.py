"""Refuses, before any step, a job that the guard could not cover."""

import json
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradward._aggregation.aggregate import listed
from gradward._aggregation.intake import DTYPES
from gradward._collective.exchange import Exchange
from gradward._errors import ConfigError
from gradward._guard.settings import Settings

_NOTE_BYTES = 2048


def find_ddp(model: object) -> DistributedDataParallel:
    model = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
    if not isinstance(model, DistributedDataParallel):
        raise ConfigError(
            f"protect() takes a DistributedDataParallel model, not {type(model).__name__}. Start the script "
            "with torchrun, wrap the model, and pass the wrapper. For rows of your own, use gradward.Guard."
        )
    return model


def reduced_parameters(model: DistributedDataParallel) -> dict[str, nn.Parameter]:
    """The parameters whose gradients DDP reduces, in the order of a row."""
    # The reducer keeps what was trainable when the model was wrapped, whatever was frozen since.
    buckets = model.reducer._get_zeros_like_grad_buckets()
    held = {id(parameter) for bucket in buckets for parameter in bucket.parameters()}
    return {name: parameter for name, parameter in model.module.named_parameters() if id(parameter) in held}


def check_job(model: DistributedDataParallel, optimizer: object, settings: Settings) -> None:
    parameters = {name: value for name, value in model.module.named_parameters() if value.requires_grad}
    problems = []
    if not isinstance(optimizer, torch.optim.Optimizer):
        problems.append(f"The second argument must be the torch optimizer, not {type(optimizer).__name__}.")
    elif not {id(p) for group in optimizer.param_groups for p in group["params"]} & set(
        map(id, parameters.values())
    ):
        problems.append("The optimizer holds none of this model's parameters. Pass the one that trains it.")
    if model._get_ddp_logging_data().get("comm_hook"):
        problems.append(
            "The model already has a communication hook, and DDP allows one. Call protect() once, alone."
        )
    for flag in "skip_all_reduce_unused_params", "_delay_all_reduce_params", "_use_python_reducer":
        if getattr(model, flag, None):
            problems.append(f"DDP's {flag.lstrip('_')} takes gradients past the guard. Turn it off.")
    sparse = [
        f"{name}.weight".lstrip(".")
        for name, module in model.module.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module.sparse
        and module.weight.requires_grad
    ]
    if sparse:
        problems.append(f"Sparse gradients cannot be aggregated: {listed(sparse)}. Use sparse=False.")
    if odd := [name for name, parameter in parameters.items() if parameter.dtype not in DTYPES]:
        problems.append(
            f"Only float32, float64, bfloat16 and float16 can be aggregated, unlike {listed(odd)}."
        )
    if len({parameter.device for parameter in parameters.values()}) > 1:
        problems.append("The model spans several devices. Give each rank one device.")
    if settings.rule.needs_reference:
        problems.append("fltrust needs a trusted gradient, which no rank has. Use it with gradward.Guard.")
    if problems:
        raise ConfigError(
            problems[0] if len(problems) == 1 else "\n- ".join(["Cannot protect this job:", *problems])
        )


def agree(exchange: Exchange, device: torch.device, settings: Settings | ConfigError) -> Settings:
    """Compare settings across ranks. Ranks that differed would later wait for each other for ever."""
    mine: Any = str(settings) if isinstance(settings, ConfigError) else settings.describe()
    note = json.dumps(mine).encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES)
    sent = exchange.everyones(torch.tensor(list(note), dtype=torch.uint8, device=device)).cpu().numpy()
    if isinstance(settings, ConfigError):
        raise settings
    notes = [row.tobytes().decode("ascii", "replace").strip() for row in sent]
    for rank, other in enumerate(notes):
        if other != notes[0]:
            raise ConfigError(
                f"Every rank must call protect() alike. Rank 0 has {notes[0]} and rank {rank} has {other}."
            )
    return settings
