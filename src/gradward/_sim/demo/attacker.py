"""A Byzantine rank, which swaps its gradient for a forged one on its way into DDP, FSDP or the server."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gradward._core import Rule, aggregate
from gradward._sim.attacks import View, make_attack
from gradward._sim.demo.plan import DemoPlan
from gradward._sim.demo.task import DemoTask, imitate_private_gradient, privacy_parameters


class Attacker:
    """One of the colluding ranks.

    It has the same weights as everyone and knows every batch, so it works out all the gradients itself.
    The attack is deterministic, so colluders agree without talking. `defence` maps all gradients to the
    update. Under `--epsilon` it knows no other's batch or noise, and makes do with imitations.
    """

    def __init__(
        self, model: nn.Module, plan: DemoPlan, task: DemoTask, rank: int, defence: Callable[[Tensor], Tensor]
    ) -> None:
        self._plan, self._task, self._defence = plan, task, defence
        self._attack = make_attack(plan.attack, seed=plan.seed)
        self._place = plan.attacking_ranks.index(rank)
        self._replica = copy.deepcopy(model)  # free of hooks, so the job and the guard see none of this work
        self._step = 0
        self._privacy = None if plan.epsilon is None else privacy_parameters(plan, task.data)
        self._forged: dict[nn.Parameter, Tensor] = {}  # For each of the replica's parameters.
        self._hooked: set[nn.Parameter] = set()
        # FSDP has a layer's whole weights only while that layer runs.
        for layer, replica in zip(model.modules(), self._replica.modules(), strict=True):
            layer.register_forward_pre_hook(partial(self._follow, replica))
        model.register_forward_hook(self._forge)

    def prepare(self, step: int) -> None:
        """Say which step the next forward and backward pass belong to."""
        self._step = step

    def _follow(self, replica: nn.Module, layer: nn.Module, _: object) -> None:
        for name, copied in replica.named_parameters(recurse=False):
            weight = getattr(layer, name)
            copied.data.copy_(weight.detach())
            if copied not in self._hooked and torch.is_grad_enabled():
                self._hooked.add(copied)
                weight.register_hook(partial(self._swap, copied))

    def _forge(self, *_: object) -> None:
        if not torch.is_grad_enabled():
            return
        step, weights = self._step, list(self._replica.parameters())
        plan, task = self._plan, self._task
        honest = torch.stack([self._gradient(rank, *task.batch(step, rank)) for rank in plan.honest_ranks])
        poisoned = {
            rank: self._attack.poison(*task.batch(step, rank), task.data.classes, step)
            for rank in plan.attacking_ranks
        }
        own = torch.stack([self._gradient(rank, x, y) for rank, (x, y) in poisoned.items()])
        rows = self._attack.forge(
            View(step, own, honest, lambda bad: self._defence(torch.cat([honest, bad])))
        )
        self._forged = dict(
            zip(weights, rows[self._place].split([each.numel() for each in weights]), strict=True)
        )

    def _gradient(self, rank: int, x: Tensor, y: Tensor) -> Tensor:
        if self._privacy is not None:
            return imitate_private_gradient(
                self._replica, x, y, self._privacy, [self._plan.seed, self._step, rank, 1]
            )
        gradients = torch.autograd.grad(cross_entropy(self._replica(x), y), list(self._replica.parameters()))
        return torch.cat([gradient.flatten() for gradient in gradients])

    def _swap(self, replica: nn.Parameter, gradient: Tensor) -> Tensor:
        return self._forged[replica].view_as(gradient).clone()


def assumed_defence(phase: str, plan: DemoPlan) -> Callable[[Tensor], Tensor]:
    """The aggregation that a searched attack tries its gradients on in this phase."""
    if phase == "defended":
        trusts = Rule(plan.rule).needs_reference  # Rank 0 is honest, and stands in for the server.
        return lambda rows: aggregate(rows, plan.rule, f=plan.f, reference=rows[0] if trusts else None)
    return lambda rows: rows.mean(0)
