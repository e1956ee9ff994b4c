"""The one added line."""

from typing import Any

import torch

from gradward._aggregation.rule import Rule
from gradward._collective import preflight
from gradward._collective.ddp import DDPGuard
from gradward._collective.exchange import Exchange
from gradward._errors import ConfigError
from gradward._guard.engine import Engine
from gradward._guard.settings import Action, Settings, check_settings


def protect(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    rule: Rule | str = "auto",
    f: int | None = None,
    action: Action = "exclude",
    iid: bool = True,
    momentum: float = 0.0,
    seed: int | None = None,
    run_dir: None = None,
    **options: Any,
) -> DDPGuard:
    """Defend a DistributedDataParallel job against bad gradients from a minority of its ranks.

    Call it on every rank, with the same arguments, before the first backward pass.

    Args:
        rule: How rows become one update. `auto` is the plain mean until a worker looks bad.
        f: The most ranks that may be bad. Only some static rules need it.
        action: `exclude` leaves bad ranks out; `watch` names them, and trains exactly as plain DDP;
            `stop` raises `WorkerNamedError` on every rank when one is named.
        iid: False if the ranks' data really differ. Then nobody is named for being different.
        momentum: For static rules: aggregate each rank's running average with this decay, such as 0.9.
        seed: Makes the detector's secret keys, and so its close calls, repeatable. An attacker who knows
            the seed can hide from part of the evidence.
        options: Options of the rule, such as `m` or `radius`.

    The guarantee covers any gradient values. It is void if half of the ranks are bad, if a rank alters
    this code or its messages, or if someone else can reach the job's network. Initial weights and
    buffers still come from rank 0.
    """
    ddp = preflight.find_ddp(model)
    exchange = Exchange(ddp.process_group)
    mine: Settings | ConfigError
    try:
        mine = check_settings(exchange.size, rule, f, action, iid, momentum, seed, run_dir, options)
        preflight.check_job(ddp, optimizer, mine)
    except ConfigError as error:
        mine = error
    settings = preflight.agree(exchange, ddp.device, mine)
    parameters = preflight.reduced_parameters(ddp)
    sizes = {name: parameter.numel() for name, parameter in parameters.items()}
    guard = DDPGuard(
        Engine(settings, sizes, exchange.rank, exchange.size), exchange, list(parameters.values())
    )
    guard._attach(ddp, optimizer)
    return guard
