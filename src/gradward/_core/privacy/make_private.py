"""`gradward.make_private`, and the checks of its privacy parameters."""

import importlib
import logging
from typing import Any, Literal, get_args

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from gradward._base.errors import ConfigError, unknown
from gradward._base.options import is_number, whole_number
from gradward._base.torch_compat import check_torch, uncompiled
from gradward._core.guard.recorder import PathLike, check_path
from gradward._core.privacy import registry
from gradward._core.privacy.account import PrivacyAccount, PrivacyParameters, epsilon_of, noise_for
from gradward._core.privacy.ledger import LEAST_NOISE, MOST_NOISE, MOST_STEPS, Ledger, LedgerEntry
from gradward._core.privacy.loader import PoissonSampler, PrivateLoader

Reduction = Literal["mean", "sum"]


def make_private(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    loader: DataLoader[Any],
    *,
    epsilon: float,
    delta: float,
    ledger: PathLike | None,
    steps: int | None = None,
    noise_multiplier: float | None = None,
    clip: float = 1.0,
    loss_reduction: Reduction = "mean",
) -> PrivateLoader:
    """Make every gradient of this worker differentially private. Train on the loader that this returns.

    Call it on each worker, before `protect` or `connect`. From then on `backward()` clips each sample's
    gradient and adds noise, before DDP, the server or `.grad` sees anything.

    Args:
        model: The whole model, in DDP or not. It is changed in place.
        optimizer: The plain torch optimizer that trains it.
        loader: This worker's data. Its `batch_size` becomes the mean size of the Poisson batches.
        epsilon: This worker's budget. The loader ends before it is exceeded.
        delta: Choose it well below one over the number of samples.
        ledger: A file, one for each worker, that counts the steps across restarts. With None the count
            ends with the process.
        steps: How many batches the budget is to last, restarts included. The noise follows from it.
        noise_multiplier: In place of `steps`: the noise, in multiples of `clip`. The steps follow from it.
        clip: The greatest length of one sample's gradient.
        loss_reduction: Whether the loss is the `mean` or the `sum` of the samples' losses.

    The guarantee is for adding or removing one sample of this worker's. It is void if a sample affects
    another's loss, if `loss_reduction` is wrong, if the ledger is lost, or if the script sends anything else
    that it has computed from the samples. A sample that several workers hold spends on each.
    """
    check_torch()
    require_opacus()
    from gradward._core.privacy import preflight
    from gradward._core.privacy.mechanism import GaussianMechanism

    module = uncompiled(model)
    module = uncompiled(module.module if isinstance(module, DistributedDataParallel) else module)
    if found := [*preflight.problems(module, optimizer)]:
        raise ConfigError("\n- ".join(["Cannot make this model private:"] * (len(found) > 1) + found))
    if loss_reduction not in get_args(Reduction):
        raise unknown("loss_reduction", loss_reduction, get_args(Reduction))
    sampler = PoissonSampler(loader)
    settings = check_parameters(epsilon, delta, steps, noise_multiplier, clip, sampler.rate, sampler.batch)
    account = PrivacyAccount(
        settings, steps, None if ledger is None else Ledger(check_path("ledger", ledger))
    )
    mechanism = GaussianMechanism(module, account, loss_reduction == "mean")
    registry.register(mechanism.parameters.values(), account)
    optimizer.register_step_pre_hook(preflight.require_no_scaler)
    optimizer.register_step_pre_hook(account.compare_with)
    return PrivateLoader(loader, sampler, mechanism)


def require_opacus() -> None:
    # Its import calls logging.basicConfig(), which does nothing while the root logger has a handler.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        importlib.import_module("opacus")
    except ImportError as error:
        raise ConfigError(
            f"Differential privacy needs Opacus ({error}). Run: pip install 'gradward[privacy]'"
        ) from error
    finally:
        logging.root.removeHandler(placeholder)


def check_parameters(
    epsilon: Any, delta: Any, steps: Any, noise: Any, clip: Any, rate: float, batch: int
) -> PrivacyParameters:
    """The checked parameters, with the noise worked out from `steps` if it was not given."""
    epsilon, delta = _within("epsilon", epsilon, 0.01, 1000), _within("delta", delta, 1e-30, 0.1)
    clip = _within("clip", clip, 1e-9, 1e9)
    if (steps is None) == (noise is None):
        raise ConfigError("Give either steps, such as epochs * len(loader), or noise_multiplier, not both.")
    if steps is not None:
        _within("steps", whole_number("steps", steps, least=1), 1, MOST_STEPS)
        noise = noise_for(epsilon, delta, rate, int(steps))
    noise = _within("noise_multiplier", noise, LEAST_NOISE, MOST_NOISE)
    if not (first := epsilon_of([LedgerEntry(noise, rate, 1)], delta)) <= epsilon:
        raise ConfigError(
            f"With noise_multiplier={noise:g}, one step alone spends epsilon {first:.3g}, and the budget is "
            f"{epsilon:g}. Raise either, or give steps instead."
        )
    return PrivacyParameters(epsilon, delta, noise, clip, rate, batch)


def _within(name: str, value: Any, least: float, most: float) -> float:
    if not (is_number(value) and least <= value <= most):
        raise ConfigError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}.")
    return float(value)
