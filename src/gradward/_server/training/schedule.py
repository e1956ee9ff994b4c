"""Restores an optimizer and its scheduler from a checkpoint, with what the factory has changed since."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from gradward._base.errors import ConfigError
from gradward._base.user_code import blaming


class Schedule:
    """Steps the learning-rate scheduler, and saves and restores it with its optimizer.

    Make it before the first step, while both are as the factory made them.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
        self._optimizer, self._scheduler, self._steps = optimizer, scheduler, 0
        self._options = list(map(_plain_options, optimizer.param_groups))
        with blaming("The scheduler's state_dict() failed"):
            self._definition = None if scheduler is None else copy.deepcopy(scheduler.state_dict())

    def step(self) -> None:
        self._steps += 1
        if self._scheduler is not None:
            with blaming(f"At step {self._steps} the scheduler's step(), which gets no argument, failed"):
                self._scheduler.step()

    def state(self) -> dict[str, Any]:
        return {
            "optimizer": self._optimizer.state_dict(),
            "optimizer_type": type(self._optimizer).__name__,
            "options": self._options,
            "scheduler": None if self._scheduler is None else self._scheduler.state_dict(),
            "scheduler_definition": self._definition,
            "scheduler_steps": self._steps,
        }

    def load(self, state: Mapping[str, Any], step: int) -> list[str]:
        """Returns what has changed, in words."""
        optimizer, saved = self._optimizer, (state["optimizer_type"], state["scheduler"] is not None)
        if saved != (type(optimizer).__name__, self._scheduler is not None):
            raise ConfigError(
                f"The checkpoint is of {saved[0]} {'with' if saved[1] else 'without'} a scheduler, and the "
                "factory now makes something else. Put it back, or choose a new run_dir."
            )
        # Version 1 has no count. A step without a quorum of sound gradients does not step the scheduler.
        self._steps = state.get(
            "scheduler_steps", min((state["scheduler"] or {}).get("last_epoch", step), step)
        )
        replays = self._scheduler is not None and self._needs_replay(state)
        if replays:
            self._replay()
        wanted = [
            _plain_options(group) | {"lr": copy.copy(group.get("lr"))} for group in optimizer.param_groups
        ]
        with blaming("The checkpoint does not fit the factory's optimizer"):
            optimizer.load_state_dict(state["optimizer"])
            if self._scheduler is not None and not replays:
                self._scheduler.load_state_dict(state["scheduler"])
        old_rates, changes = self._rates(), []
        groups = zip(optimizer.param_groups, state["options"], self._options, wanted, strict=True)
        for group, old, new, now in groups:
            changed = _changed(old, new)
            scheduled = ["lr", *(key for key in new if now[key] != new[key])] if replays else []
            # The other options may be the optimizer's own running values, such as a count of steps.
            group.update({key: now[key] for key in (*changed, *scheduled)})
            if words := ", ".join(f"{key} from {old[key]} to {new[key]}" for key in changed):
                changes.append(f"The factory has changed {words}. The job goes on with that.")
        if replays and not _same(
            [old_rates, state["scheduler"]], [self._rates(), self._scheduler.state_dict()]
        ):
            changes.append(
                f"The factory's schedule is not the checkpoint's. The job goes on with the new one, from its "
                f"step {self._steps}: the learning rate is {self._rates()[0]:.4g}, and was "
                f"{old_rates[0]:.4g}."
            )
        return changes

    def _needs_replay(self, state: Mapping[str, Any]) -> bool:
        """A scheduler's saved state holds its length too, so loading it would bring the old schedule back.

        Torch's own depend on the step alone, and may hide their length in a function. Any other may depend
        on how the training went, so it is loaded unless it is known to have changed.
        """
        changed = any(map(_changed, state["options"], self._options))
        if changed or type(self._scheduler).__module__.startswith("torch."):
            return True
        if "scheduler_definition" not in state:
            return isinstance(self._scheduler, torch.optim.lr_scheduler.LRScheduler)
        return not _same(state["scheduler_definition"], self._definition)

    def _replay(self) -> None:
        what = f"The factory's scheduler does not reach the checkpoint's step, {self._steps}"
        with blaming(what), warnings.catch_warnings(action="ignore"):  # Of steps before the optimizer's.
            for _ in range(self._steps):
                self._scheduler.step()

    def _rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self._optimizer.param_groups]


def _plain_options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key, value in new.items() if old.get(key, value) != value]


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return torch.equal(one.cpu(), other.cpu())
    return bool(one == other)
