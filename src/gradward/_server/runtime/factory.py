"""Calls the user's factory for the server's model and optimizer, and checks what it returns."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from gradward._base.errors import ConfigError, unknown
from gradward._base.user_code import blaming, load_function
from gradward._core import check_replay
from gradward._server.config import Config
from gradward._server.protocol.job_spec import incompatible
from gradward._server.training.auditor import Auditor
from gradward._server.training.learner import Learner

_PARTS = ("model", "optimizer", "scheduler", "validation", "replay")
_MAX_RISE = 0.5


def make_learner(config: Config) -> Learner:
    name = config.factory
    _, function = load_function(name, config.folder)
    with blaming(f"Calling {name} with no arguments failed"):
        made = function()
    parts = (
        dict(zip(_PARTS, made, strict=False)) if isinstance(made, tuple | list) and len(made) <= 3 else made
    )
    if not isinstance(parts, Mapping) or not isinstance(parts.get("optimizer"), torch.optim.Optimizer):
        raise ConfigError(
            f"{name} must return (model, optimizer), or a dict with those keys and perhaps 'scheduler', "
            f"'validation' and 'replay'. It returned {type(made).__name__}, with no torch optimizer in that "
            "place."
        )
    for key in parts.keys() - _PARTS:
        raise unknown(f"key from {name}:", key, _PARTS)
    if parts.get("validation") is None:
        if config.max_rise is not None or config.settings.rule.needs_reference:
            what = "guard.max_rise" if config.max_rise is not None else "Rule fltrust"
            raise ConfigError(
                f"{what} needs trusted data. Have {name} return a dict whose 'validation' is a function from "
                "the model to its loss on that data."
            )
        max_rise = math.inf
    else:
        max_rise = config.max_rise or _MAX_RISE
    model, auditor = parts.get("model"), _auditor(config, parts)
    learner = Learner(
        model, parts["optimizer"], parts.get("scheduler"), parts.get("validation"), max_rise, auditor
    )
    held = {id(weight) for group in learner.optimizer.param_groups for weight in group["params"]}
    if not held & set(map(id, learner.schema.tensors("trained"))):
        raise ConfigError(f"The optimizer from {name} holds none of the model's parameters.")
    if config.settings.rule.needs_reference:
        learner.reference()
    return learner


def _auditor(config: Config, parts: Mapping[str, Any]) -> Auditor | None:
    if (terms := check_replay(parts.get("replay"), config.replay_share, config.replay_tolerance)) is None:
        return None
    if config.spec.group_size:
        raise incompatible("replay")
    if config.spec.local_steps > 1:
        raise ConfigError(
            "Replay audits do not work with local_steps above 1: an update then depends on the worker's "
            "optimizer, whose state only the worker knows. Drop one of the two."
        )
    # Not guard.seed: workers could guess a small one from what they are sent, and so the detector's keys.
    return Auditor(terms, parts.get("model"), torch.initial_seed(), parts["optimizer"])
