"""The loss and the metric that the user reports, as a few numbers that travel in a step's exchange."""

import math
import numbers
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gradward._base.errors import ConfigError
from gradward._base.torch_compat import local_tensor
from gradward._core.arrays import Floats

# The columns of the table of readings, which has a line for each worker. A sign of 0 stands for none given.
READING_COLUMNS = 9
LOSS, LOSS_COUNT, LOSS_CHANCE, METRIC, METRIC_SIGN, METRIC_CHANCE, RATE, METADATA, EPSILON = range(9)

Value = float | torch.Tensor


@dataclass
class Readings:
    """One worker's reports since the last step. Tensors stay on their device, so nothing waits for it."""

    line: dict[int, Value] = field(default_factory=dict)

    def add(self, loss: Any, metric: Any, chance: Any, lower_is_better: Any) -> None:
        level = _check(loss, metric, chance, lower_is_better)
        new: dict[int, Value] = {}
        if loss is not None:
            new[LOSS] = _number("loss", loss) + self.line.get(LOSS, 0.0)
            new[LOSS_COUNT], new[LOSS_CHANCE] = self.line.get(LOSS_COUNT, 0.0) + 1, level
        if metric is not None:
            new[METRIC] = _number("metric", metric)
            new[METRIC_SIGN], new[METRIC_CHANCE] = -1.0 if lower_is_better else 1.0, level
        self.line.update(new)

    def drop_loss(self) -> None:
        self.line = {at: each for at, each in self.line.items() if at not in (LOSS, LOSS_COUNT, LOSS_CHANCE)}

    def take(self) -> dict[int, Value]:
        line, self.line = self.line, {}
        return line


def as_floats(line: dict[int, Value]) -> Floats:
    floats = np.zeros(READING_COLUMNS)
    floats[list(line)] = [float(value) for value in line.values()]
    return floats


def readings_table(n: int, loss: Any, metric: Any, chance: Any, lower_is_better: Any) -> Floats:
    """The table for a caller that reports for all `n` workers, with one value or one for each."""
    readings = Readings()
    losses, metrics = _each("loss", loss, n), _each("metric", metric, n)
    readings.add(None if loss is None else 0.0, None if metric is None else 0.0, chance, lower_is_better)
    table = np.tile(as_floats(readings.line), (n, 1))
    table[:, LOSS], table[:, METRIC] = losses, metrics
    return table


def token_count(tokens: Any) -> Value:
    """A tensor on a GPU stays there, unchecked."""
    count = _number("tokens", tokens)
    if isinstance(count, float) and not 0 <= count < math.inf:
        raise ConfigError(f"tokens is how many tokens or samples are behind a gradient, not {tokens!r}.")
    return count


def token_counts(tokens: Any, n: int) -> Floats:
    return np.broadcast_to([float(token_count(each)) for each in _each("tokens", tokens, n)], n)


def _check(loss: Any, metric: Any, chance: Any, lower_is_better: Any) -> float:
    """Returns the level of chance, or NaN."""
    if loss is None and metric is None:
        raise ConfigError("observe() needs a loss, a metric or tokens, as in guard.observe(loss=loss).")
    if not isinstance(lower_is_better, bool):
        raise ConfigError(f"lower_is_better must be True or False, not {lower_is_better!r}.")
    if chance is None:
        return math.nan
    if loss is not None and metric is not None:
        raise ConfigError("chance is the level of one value. Hand in the loss and the metric in two calls.")
    if not math.isfinite(level := float(_number("chance", chance))):
        raise ConfigError(f"chance is what guessing would score, such as 0.1, not {chance!r}.")
    return level


def _number(name: str, value: Any) -> Value:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        local = local_tensor(value.detach())
        if local.device.type == "cpu":
            return float(local)
        return local.reshape(()).to(torch.float32, copy=True)  # The caller may go on to change its own.
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        shown = (
            f"one of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        )
        raise ConfigError(f"{name} must be one real number or a tensor of one, not {shown}. Take its mean.")
    return float(value)


def _each(name: str, value: Any, n: int) -> list[float]:
    if value is None:
        return [0.0]
    several = isinstance(value, list | tuple) or (getattr(value, "ndim", 0) == 1 and len(value) != 1)
    if several and len(value) != n:
        raise ConfigError(f"{name} must be one number, or one for each of the {n} workers, not {len(value)}.")
    return [float(_number(name, each)) for each in (value if several else [value])]
