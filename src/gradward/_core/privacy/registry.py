"""Lets `protect` and `connect` find out that a model is private."""

import weakref
from collections.abc import Iterable

import torch
from torch import nn

from gradward._base.errors import ConfigError
from gradward._base.text import listed
from gradward._core.privacy.account import PrivacyAccount

OPACUS_REFUSAL = (
    "Opacus's own optimizers and wrappers make gradients out of the guard's sight, and its distributed "
    "optimizer adds all noise on rank 0, where a robust rule would discard it. In place of PrivacyEngine, "
    "call gradward.make_private(model, optimizer, loader, ...), which adds noise on every worker."
)
# By each private parameter's id. The model's hooks keep the account alive, and with it these entries.
_ACCOUNTS: "weakref.WeakValueDictionary[int, PrivacyAccount]" = weakref.WeakValueDictionary()


def register(parameters: Iterable[torch.Tensor], account: PrivacyAccount) -> None:
    account.parameters = tuple(parameters)
    _ACCOUNTS.update(dict.fromkeys(map(id, account.parameters), account))


def is_private(model: object) -> bool:
    return isinstance(model, nn.Module) and any(id(each) in _ACCOUNTS for each in model.parameters())


def is_from_opacus(part: object) -> bool:
    return any(kind.__module__.partition(".")[0] == "opacus" for kind in type(part).__mro__)


def is_hooked_by_opacus(model: object) -> bool:
    return isinstance(model, nn.Module) and any(hasattr(each, "grad_sample") for each in model.parameters())


def account_of(model: object, optimizer: object = None) -> PrivacyAccount | None:
    """None for an ordinary model. Raises `ConfigError` if some of its gradient would leave without noise."""
    if is_from_opacus(optimizer) or is_hooked_by_opacus(model):
        raise ConfigError(OPACUS_REFUSAL)
    if not isinstance(model, nn.Module) or not is_private(model):
        return None
    account = next(_ACCOUNTS[id(each)] for each in model.parameters() if id(each) in _ACCOUNTS)
    trained = ((name, each) for name, each in model.named_parameters() if each.requires_grad)
    if bare := [repr(name) for name, each in trained if _ACCOUNTS.get(id(each)) is not account]:
        raise ConfigError(
            f"Only a part of this model is private: not {listed(bare)}. Give make_private() the whole model, "
            "once, with every layer that will be trained unfrozen."
        )
    return account
