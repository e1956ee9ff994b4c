"""The user's options for replay audits, checked once at the start."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from gradward._base.errors import ConfigError
from gradward._base.options import is_number

# (model, worker, step) -> the loss, or the losses of the micro-batches.
ReplayFunction = Callable[[Any, Any, int], torch.Tensor | Iterable[torch.Tensor]]

_SHARE, _MOST_TOLERANCE = 0.1, 0.5
_FINE, _COARSE = 1e-3, 1e-2


@dataclass(frozen=True)
class ReplaySettings:
    """The replay function, the share of gradients to audit, and the difference that passes as rounding."""

    rebuild: ReplayFunction
    share: float
    tolerance: float | None  # None leaves it to the device and the precision.


def check_replay(rebuild: Any, share: Any, tolerance: Any) -> ReplaySettings | None:
    if rebuild is None:
        if share is not None or tolerance is not None:
            raise ConfigError(
                "replay_share and replay_tolerance are for replay audits. Give replay too: a function of "
                "(model, worker, step) that returns that worker's loss at that step."
            )
        return None
    if not _takes_three(rebuild):
        raise ConfigError(
            "replay must be a function of (model, worker, step) that returns that worker's loss at that "
            f"step, not {rebuild!r:.80}."
        )
    return ReplaySettings(
        rebuild, check_share(_SHARE if share is None else share), check_tolerance(tolerance)
    )


def check_share(share: Any, name: str = "replay_share") -> float:
    if not (is_number(share) and 0 < share <= 1):
        raise ConfigError(f"{name} is the share of gradients to audit: above 0 and at most 1, not {share!r}.")
    return float(share)


def check_tolerance(tolerance: Any) -> float | None:
    if tolerance is not None and not (is_number(tolerance) and 0 <= tolerance <= _MOST_TOLERANCE):
        raise ConfigError(
            f"replay_tolerance is a share of the gradient's length, from 0 to {_MOST_TOLERANCE}, such as "
            f"0.01, not {tolerance!r}."
        )
    return None if tolerance is None else float(tolerance)


def default_tolerance(parameters: Iterable[torch.Tensor]) -> float:
    """Accelerators add in no fixed order, and often in 16 bits or TF32 whatever the weights are."""
    return _FINE if all(each.is_cpu and each.element_size() >= 4 for each in parameters) else _COARSE


def _takes_three(function: Any) -> bool:
    if not callable(function) or isinstance(function, torch.nn.Module):
        return False
    try:
        inspect.signature(function).bind(None, 0, 0)
    except TypeError:
        return False
    except ValueError:  # Some built-in callables have no signature.
        pass
    return True
