"""One training run: a cluster simulated in one process, with one attack and one defence."""

import copy
import logging
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradward._base.errors import QuorumError
from gradward._base.events import Event
from gradward._core import Guard
from gradward._sim.arena.defences import Defence, GossipDefence, GuardDefence, TreeDefence
from gradward._sim.arena.records import NO_ATTACK, RunRecord, RunSettings
from gradward._sim.arena.task import Task, device_of
from gradward._sim.arena.workers import (
    draw_batches,
    parameter_sizes,
    set_gradient,
    split_samples,
    trainable,
    worker_gradients,
)
from gradward._sim.attacks import Attack, LocalStep, View, make_attack

# The clean samples behind a trusted gradient.
ROOT_SAMPLES = 100
MAX_WARNINGS = 10
_EXPECTED = ("named", "outlier", "not_finite", "left_out")  # The events that any attack is meant to cause.
DIVERGED = "the weights are no longer finite"


@dataclass(frozen=True)
class StepTrace:
    """What the workers sent at one step, and what the defence made of it."""

    step: int
    attackers: tuple[int, ...]
    attacking: bool
    gradients: Tensor
    excluded: Collection[int]
    events: tuple[Event, ...]


class Cluster:
    """Simulated workers that train one shared model. Nothing in it depends on the defence."""

    def __init__(self, task: Task, attack: Attack | None, settings: RunSettings) -> None:
        self.task, self.attack, self.settings = task, attack, settings
        self.model = task.new_model()
        self.device = device_of(self.model)
        self.optimizer = task.optimizer(self.model.parameters())
        self.rates = [group["lr"] for group in self.optimizer.param_groups]
        self.sizes = parameter_sizes(self.model)
        ends = zip(self.sizes.items(), accumulate(self.sizes.values()), strict=True)
        self.columns = {name: slice(end - size, end) for (name, size), end in ends}
        # The latest step's batches, and the gradients that were sent.
        self.x = self.y = self.sent = torch.empty(0)

        data, roles, root = np.random.default_rng(settings.seed).spawn(3)
        groups = task.train_y if task.groups is None else task.groups
        held = (
            [np.arange(len(groups))] * settings.workers
            if settings.pooled
            else split_samples(groups, settings.workers, settings.dirichlet, data)
        )
        self.batches = draw_batches(held, settings.batch, data)
        self.root = torch.from_numpy(root.permutation(len(task.train_y))[:ROOT_SAMPLES])
        # Drawn at random, so that a rule which breaks ties by position gains nothing from it.
        order, bad = roles.permutation(settings.workers).tolist(), settings.attackers if attack else 0
        self.attackers, self.honest = sorted(order[:bad]), sorted(order[bad:])

    def gradients(self, step: int) -> Tensor:
        """Every worker's true gradient of its next batch, the attackers' batches being poisoned."""
        self.x, self.y = self._batches(step)
        return worker_gradients(self.model, self.task.loss, self.x, self.y, buffers_from=self.honest[0])

    def _batches(self, step: int) -> tuple[Tensor, Tensor]:
        samples = next(self.batches)
        x = self.task.train_x.index_select(0, samples.flatten()).unflatten(0, samples.shape)
        y = self.task.train_y[samples]
        if self.attack:
            for worker in self.attackers:
                x[worker], y[worker] = self.attack.poison(x[worker], y[worker], self.task.classes, step)
        return x.to(self.device), y.to(self.device)

    def reference(self) -> Tensor:
        """The gradient of a small clean sample."""
        x, y = (data[self.root][None].to(self.device) for data in (self.task.train_x, self.task.train_y))
        return worker_gradients(self.model, self.task.loss, x, y, buffers_from=None)[0]

    def forge(self, step: int, gradients: Tensor, defence: Defence, reference: Tensor | None) -> None:
        """Put what the attackers send in place of their gradients."""
        copy_guard = defence.copy_guard if isinstance(defence, GuardDefence) and reference is None else None
        self._forge(step, gradients, lambda tried: defence.probe(tried, reference), copy_guard)

    def model_of(self, worker: int) -> nn.Module:
        return self.model

    def _local_step(self, worker: int) -> LocalStep:
        model = self.model_of(worker)
        rows = partial(worker_gradients, model, self.task.loss, buffers_from=None)
        return LocalStep(model, self.x[worker], self.y[worker], lambda x, y: rows(x[None], y[None])[0])

    def _forge(
        self,
        step: int,
        gradients: Tensor,
        update_for: Callable[[Tensor], Tensor],
        copy_guard: Callable[[], Guard] | None = None,
    ) -> None:
        self.sent = gradients
        if not self.attack or not self.attackers:
            return
        bad, good = (torch.tensor(workers, device=self.device) for workers in (self.attackers, self.honest))

        def probe(candidates: Tensor) -> Tensor:
            try:
                return update_for(gradients.index_copy_(0, bad, candidates))
            except QuorumError:
                # A refused step moves nothing.
                return torch.zeros_like(gradients[0])

        own, honest = gradients.index_select(0, bad), gradients.index_select(0, good)
        local = [self._local_step(worker) for worker in self.attackers]
        view = View(step, own, honest, probe, tuple(self.attackers), local, self.columns, copy_guard)
        gradients.index_copy_(0, bad, self.attack.forge(view))

    def apply(self, step: int, update: Tensor) -> None:
        """One optimizer step. The rate falls to zero over the second half, to steady the final accuracy."""
        self._descend(step, update, self.model, self.optimizer)

    def _descend(self, step: int, update: Tensor, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        for group, rate in zip(optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * min(1.0, 2 * (1 - step / self.settings.steps))
        set_gradient(model, update)
        optimizer.step()

    def advance(self, step: int, defence: Any) -> Collection[int]:
        """One whole step. Returns the workers that were left out of it."""
        gradients = self.gradients(step)
        reference = self.reference() if defence.needs_reference else None
        self.forge(step, gradients, defence, reference)
        update, excluded = defence.step(gradients, reference)
        if update is not None:
            self.apply(step, update)
        return list(excluded)

    def evaluated_models(self) -> list[nn.Module]:
        """The models of which the worst is the run's result."""
        return [self.model]

    def diverged(self) -> bool:
        return not all(math.isfinite(parameter.detach().abs().max()) for parameter in trainable(self.model))


class GossipCluster(Cluster):
    """Simulated workers that each have a model and an optimizer of their own, and mix weights by gossip."""

    def __init__(self, task: Task, attack: Attack | None, settings: RunSettings) -> None:
        super().__init__(task, attack, settings)
        self.models = [copy.deepcopy(self.model) for _ in range(settings.workers)]
        self.optimizers = [task.optimizer(model.parameters()) for model in self.models]
        self.model = self.models[self.honest[0]]

    def model_of(self, worker: int) -> nn.Module:
        return self.models[worker]

    def advance(self, step: int, defence: GossipDefence) -> Collection[int]:
        """A worker counts as left out if any honest one left it out."""
        self.x, self.y = self._batches(step)
        batches = zip(self.models, self.x, self.y, strict=True)
        gradients = torch.cat(
            [worker_gradients(model, self.task.loss, x[None], y[None]) for model, x, y in batches]
        )
        victim = max(self.honest, key=lambda each: len({*defence.graph.around(each)} & {*self.attackers}))
        self._forge(step, gradients, lambda tried: defence.probe(tried, victim))
        before = self._weights()
        for row, model, optimizer in zip(gradients, self.models, self.optimizers, strict=True):
            self._descend(step, row, model, optimizer)
        after, excluded = self._weights(), set[int]()
        for worker, model in enumerate(self.models):
            mixed, left_out = defence.mix(worker, before[worker], after)
            excluded.update(left_out if worker in self.honest else ())
            parameters = trainable(model)
            for each, part in zip(parameters, mixed.split([p.numel() for p in parameters]), strict=True):
                each.data.copy_(part.view(each.shape))
        return excluded

    def evaluated_models(self) -> list[nn.Module]:
        return [self.models[worker] for worker in self.honest]

    def _weights(self) -> Tensor:
        return torch.stack([torch.cat([p.detach().flatten() for p in trainable(m)]) for m in self.models])


@contextmanager
def _captured_warnings() -> Iterator[list[str]]:
    """Keeps a simulated guard's log off the screen. Its verdicts are in the record; the rest is collected."""
    warnings: list[str] = []

    def capture(record: logging.LogRecord) -> bool:
        event = getattr(record, "event", None)
        if event is not None and event.kind not in _EXPECTED:
            warnings.append(event.message)
        return event is None

    logger = logging.getLogger("gradward")
    logger.addFilter(capture)
    try:
        yield warnings
    finally:
        logger.removeFilter(capture)


def simulate(
    task: Task,
    attack: str,
    defence: Defence | GossipDefence,
    settings: RunSettings,
    on_step: Callable[[], None] | None = None,
    trace: Callable[[StepTrace], None] | None = None,
) -> RunRecord:
    """Train `task` through a fresh `defence` under `attack`, which is a spec or `"none"`.

    Under one seed, every attack and defence starts from the same weights and draws the same batches.
    """
    plan = (
        None
        if attack == NO_ATTACK
        else make_attack(attack, seed=settings.seed, trigger=task.trigger, in_arena=True)
    )
    left_out = [0] * settings.workers
    ended = None
    with torch.random.fork_rng(devices=[]), _captured_warnings() as warnings:
        torch.manual_seed(settings.seed)
        cluster = (GossipCluster if isinstance(defence, GossipDefence) else Cluster)(task, plan, settings)
        if isinstance(defence, GuardDefence | TreeDefence | GossipDefence):
            defence.begin(cluster.sizes)
        if isinstance(defence, GuardDefence):
            defence.read(cluster.optimizer, trainable(cluster.model))
        for step in range(settings.steps):
            try:
                excluded = cluster.advance(step, defence)
            except QuorumError as error:
                ended = f"stopped at step {step}: {error}"
                break
            for worker in excluded:
                left_out[worker] += 1
            if on_step:
                on_step()
            if trace:
                attacking, events = (
                    bool(plan and plan.schedule.strength(step)),
                    getattr(defence, "events", ()),
                )
                trace(StepTrace(step, tuple(cluster.attackers), attacking, cluster.sent, excluded, events))
            if cluster.diverged():
                ended = f"diverged at step {step}: {DIVERGED}"
                break
        models, trigger = cluster.evaluated_models(), plan.tactic.trigger if plan else None
        accuracy = min(map(task.accuracy, models))
        losses = [loss for loss in map(task.held_out_loss, models) if loss is not None]
        planted = not plan or plan.plants_backdoor
        backdoor = max(task.backdoor_success(model, trigger) for model in models) if planted else None

    def share(workers: list[int]) -> float:
        return sum(left_out[worker] for worker in workers) / max(1, len(workers) * (step + 1))

    return RunRecord(
        task=task.name,
        attack=attack,
        defence=defence.name,
        settings=settings,
        accuracy=accuracy,
        backdoor=backdoor,
        attackers=tuple(cluster.attackers),
        start=plan.schedule.start if plan else 0,
        named=tuple(sorted(defence.named().items())),
        honest_left_out=share(cluster.honest),
        attackers_left_out=share(cluster.attackers),
        ended=ended,
        warnings=tuple(warnings[:MAX_WARNINGS]),
        loss=max(losses, default=None),
    )
