"""Gives a worker's forward passes the random numbers that the server will replay them with."""

from collections.abc import Sequence

import torch

from gradward._base.torch_compat import write_count
from gradward._core.replay.seeder import ForwardSeeder


class ReplaySeeding:
    """Seeds each forward pass of a worker's model, in a job with replay audits."""

    def __init__(self, model: torch.nn.Module, weights: Sequence[torch.Tensor]) -> None:
        self._weights, self._seeder = weights, ForwardSeeder(weights[0].device)
        self._versions: dict[int, int] = {}  # Of the gradients, as the latest backward pass left them.
        self._model, self.handles = model, list[torch.utils.hooks.RemovableHandle]()

    def start(self, seed: int | None) -> None:
        """With each new model. A job without audits sends no seed, and gets no hooks."""
        if seed is None:
            return self.remove()
        if not self.handles:
            self.handles = self._seeder.attach(self._model, self._before)
            self.handles += [each.register_post_accumulate_grad_hook(self._note) for each in self._weights]
        self._versions.clear()
        return self._seeder.start(seed)

    def remove(self) -> None:
        while self.handles:
            self.handles.pop().remove()

    def _note(self, weight: torch.Tensor) -> None:
        if weight.grad is not None:
            self._versions[id(weight)] = write_count(weight.grad)

    def _before(self) -> None:
        """A step that is begun anew, as after a GradScaler has skipped it, gets the same numbers again."""
        if versions := self._versions:
            self._versions = {}
            gradients = {id(each): each.grad for each in self._weights if each.grad is not None}
            size = float(sum(each.norm().double() for each in gradients.values()))
            # A micro-batch's gradient may be zero by itself, as when all of its labels are masked.
            untouched = all(
                key in gradients and write_count(gradients[key]) == at for key, at in versions.items()
            )
            if not size < torch.inf or not (size or untouched):
                self._seeder.passes = 0
