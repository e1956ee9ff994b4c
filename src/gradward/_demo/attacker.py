"""A rank that swaps its gradient for a forged one on its way into DDP."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gradward._attacks import View, make_attack
from gradward._demo.plan import Plan
from gradward._demo.task import Task


class Attacker:
    """One of the colluding ranks.

    It has the same weights as everyone and knows every batch, so it works out all the gradients itself.
    The attack is deterministic, so colluders agree without talking. `defence` maps all rows to the update.
    """

    def __init__(
        self, model: nn.Module, plan: Plan, task: Task, rank: int, defence: Callable[[Tensor], Tensor]
    ) -> None:
        self._plan, self._task, self._defence = plan, task, defence
        self._attack = make_attack(plan.attack, seed=plan.seed)
        self._place = plan.attacking_ranks.index(rank)
        self._weights = list(model.parameters())
        self._twin = copy.deepcopy(model)  # free of hooks, so DDP and the guard see none of this work
        self._forged: tuple[Tensor, ...] = ()
        for index, weight in enumerate(self._weights):
            weight.register_hook(partial(self._swap, index))

    def prepare(self, step: int) -> None:
        """Forge the gradient that the next backward pass will send."""
        with torch.no_grad():
            for twin, weight in zip(self._twin.parameters(), self._weights, strict=True):
                twin.copy_(weight)
        plan, task = self._plan, self._task
        honest = torch.stack([self._row(*task.batch(step, rank)) for rank in plan.honest_ranks])
        poisoned = (
            self._attack.poison(*task.batch(step, rank), task.data.classes, step)
            for rank in plan.attacking_ranks
        )
        own = torch.stack([self._row(x, y) for x, y in poisoned])
        rows = self._attack.forge(
            View(step, own, honest, lambda bad: self._defence(torch.cat([honest, bad])))
        )
        self._forged = rows[self._place].split([weight.numel() for weight in self._weights])

    def _row(self, x: Tensor, y: Tensor) -> Tensor:
        gradients = torch.autograd.grad(cross_entropy(self._twin(x), y), list(self._twin.parameters()))
        return torch.cat([gradient.flatten() for gradient in gradients])

    def _swap(self, index: int, gradient: Tensor) -> Tensor:
        return self._forged[index].view_as(gradient).clone()
