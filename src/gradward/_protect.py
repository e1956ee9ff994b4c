"""The one added line."""

from collections.abc import Sequence
from typing import Any

import torch

from gradward._aggregation.rule import Rule
from gradward._collective import JobGuard, Request
from gradward._guard.settings import Action
from gradward._integrations import TrainerGuard, protect_any


def protect(
    model: object,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    rule: Rule | str = "auto",
    f: int | None = None,
    action: Action = "exclude",
    iid: bool = True,
    momentum: float = 0.0,
    seed: int | None = None,
    verify_every: int | None = None,
    run_dir: None = None,
    **options: Any,
) -> JobGuard | TrainerGuard:
    """Defend a DDP or FSDP2 job against bad gradients from a minority of its ranks.

    Call it on every rank, with the same arguments, before the first backward pass.

    Args:
        model: The wrapped model, such as `accelerator.prepare` returns. Or a Trainer of Lightning or
            Transformers that has yet to start: its checkpoints then hold the guard's state.
        optimizer: The one that trains the model, or a list of them. A Trainer supplies its own.
        rule: How rows become one update. `auto` is the plain mean until a worker looks bad.
        f: The most ranks that may be bad. Only some static rules need it.
        action: `exclude` leaves bad ranks out; `watch` names them, and trains exactly as plain DDP;
            `stop` raises `WorkerNamedError` on every rank when one is named.
        iid: False if the ranks' data really differ. Then nobody is named for being different.
        momentum: For static rules: aggregate each rank's running average with this decay, such as 0.9.
        seed: Makes the detector's secret keys, and so its close calls, repeatable. An attacker who knows
            the seed can hide from part of the evidence.
        verify_every: The steps between comparisons of DDP's replicas. By default 20 to 1,000, by the
            model's size.
        options: Options of the rule, such as `m` or `radius`.

    The guarantee covers any gradient values. It is void if half of the ranks are bad, if a rank alters
    this code or its messages, if someone else can reach the job's network, or if the environment sets
    GRADWARD_MODE to `watch` or `off`. `guard.summary()` says what is in force.
    """
    request = Request(rule, f, action, iid, momentum, seed, verify_every, run_dir, options)
    return protect_any(model, optimizer, request)
