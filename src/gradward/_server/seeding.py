"""Gives a worker's forward passes the random numbers that the server will replay them with."""

from collections.abc import Sequence

import torch

from gradward._replay.dice import Dice


class Seeding:
    def __init__(self, model: torch.nn.Module, weights: Sequence[torch.Tensor]) -> None:
        self._weights, self._dice, self._backed = weights, Dice(weights[0].device), False
        self._model, self.handles = model, list[torch.utils.hooks.RemovableHandle]()

    def start(self, seed: int | None) -> None:
        """With each new model. A job without audits sends no seed, and gets no hooks."""
        if seed is None:
            return self.remove()
        if not self.handles:
            self.handles = self._dice.attach(self._model, self._before)
            self.handles += [each.register_post_accumulate_grad_hook(self._note) for each in self._weights]
        self._backed = False
        return self._dice.start(seed)

    def remove(self) -> None:
        while self.handles:
            self.handles.pop().remove()

    def _note(self, _: torch.Tensor) -> None:
        self._backed = True

    def _before(self) -> None:
        """A step that is begun anew, as after a GradScaler has skipped it, gets the same numbers again."""
        if self._backed:
            self._backed = False
            sizes = [each.grad.norm().double() for each in self._weights if each.grad is not None]
            if not 0 < float(sum(sizes)) < torch.inf:
                self._dice.passes = 0
