"""The defences that turn a simulated cluster's gradients into an update: none, a guard, or a topology."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from gradward._base.errors import ConfigError, unknown
from gradward._base.options import parse_call
from gradward._core import Guard, Rows, Rule, Settings, StepInputs, aggregate, check_settings
from gradward._distributed import (
    Graph,
    Group,
    LocalTransport,
    Neighbourhood,
    TreeAggregator,
    fit_settings,
    mix_neighbours,
    parse_topology,
    tolerance_report,
)
from gradward._sim.arena.records import RunSettings

UNDEFENDED = "mean"
DEFAULT_MOMENTUM = 0.9
TOPOLOGY_SEPARATOR = "@"  # Between a rule and its topology.


class Defence(Protocol):
    """A defence and its state through one run. `reference` is a trusted gradient, if it needs one."""

    name: str
    needs_reference: bool

    def step(self, gradients: Tensor, reference: Tensor | None) -> tuple[Tensor, Collection[int]]:
        """The update, and the workers left out of it."""

    def probe(self, gradients: Tensor, reference: Tensor | None) -> Tensor:
        """The update that `step` would give, with no change of state."""

    def named(self) -> Mapping[int, int]:
        """The step at which each named worker was named."""


class PlainMean:
    """Stock DDP: no screening, no detection."""

    name = UNDEFENDED
    needs_reference = False

    def step(self, gradients: Tensor, reference: Tensor | None) -> tuple[Tensor, Collection[int]]:
        return gradients.mean(0), ()

    def probe(self, gradients: Tensor, reference: Tensor | None) -> Tensor:
        return gradients.mean(0)

    def named(self) -> Mapping[int, int]:
        return {}


class GuardDefence:
    """A real `Guard` as a defence.

    `name` is a rule, which `momentum+` or `momentum(beta=0.99)+` may precede. Only a rule that needs `f` is
    told it.
    """

    def __init__(self, name: str, settings: RunSettings, f: int) -> None:
        momentum, rule = _split_momentum(name)
        described = Rule(rule, f=f)
        self.name = name
        self.needs_reference = described.needs_reference
        self.guard = Guard(
            settings.workers,
            rule=rule,
            f=f if described.needs_f else None,
            iid=settings.iid,
            seed=settings.seed,
            momentum=momentum or 0.0,
        )

    def step(self, gradients: Tensor, reference: Tensor | None) -> tuple[Tensor, Collection[int]]:
        step = self.guard.step(gradients, reference=reference)
        return step.update, [int(worker) for worker in step.excluded]

    def probe(self, gradients: Tensor, reference: Tensor | None) -> Tensor:
        return self.guard.rehearse(gradients, reference=reference)

    def named(self) -> Mapping[int, int]:
        return {int(worker): verdict.step for worker, verdict in self.guard.named.items()}


class TreeDefence:
    """Hierarchical aggregation as a real job runs it, with every group in this process."""

    needs_reference = False

    def __init__(self, name: str, root: Group, settings: Settings, report: dict[str, Any]) -> None:
        self.name, self.report, self.engine = name, report, TreeAggregator(root, settings)

    def step(self, gradients: Tensor, reference: Tensor | None) -> tuple[Tensor, Collection[int]]:
        self.engine.transport = LocalTransport(gradients)
        outcome = self.engine.step(Rows.of([gradients]), StepInputs())
        return self.engine.transport.update(), np.flatnonzero(outcome.weights == 0).tolist()

    def probe(self, gradients: Tensor, reference: Tensor | None) -> Tensor:
        self.engine.transport = LocalTransport(gradients)
        self.engine.rehearse(Rows.of([gradients]), StepInputs())
        return self.engine.transport.update()

    def named(self) -> Mapping[int, int]:
        """A verdict on a whole group names none of its workers. It is among the run's warnings."""
        return {worker: verdict.step for worker, verdict in self.engine.roster.verdicts.items()}


class GossipDefence:
    """Gossip with a guard for each worker. It mixes weights, so there is no update that all share."""

    needs_reference = False

    def __init__(self, name: str, graph: Graph, settings: Settings, report: dict[str, Any]) -> None:
        self.name, self.report, self.graph, self._rule = name, report, graph, settings.rule
        self.guards = [
            Guard.around(Neighbourhood(graph, worker, settings, None))
            for worker in range(len(settings.workers))
        ]

    def mix(self, worker: int, before: Tensor, weights: Tensor) -> tuple[Tensor, list[int]]:
        """A worker's new weights from everyone's, and the workers that it left out."""
        around = self.graph.around(worker)
        gradients, in_step = [weights[each] for each in around], np.ones(len(around), dtype=bool)
        mixed, outcome = mix_neighbours(self.guards[worker], before, gradients, in_step)
        return mixed, [each for each, weight in zip(around, outcome.weights, strict=True) if not weight]

    def probe(self, gradients: Tensor, victim: int) -> Tensor:
        """Roughly what one worker makes of these gradients: its rule, without its history."""
        return aggregate(gradients[torch.tensor(self.graph.around(victim))], self._rule)

    def named(self) -> Mapping[int, int]:
        """When each was first named by any other worker."""
        steps: dict[int, int] = {}
        for guard in self.guards:
            for verdict in (verdict for at, verdict in guard.engine.roster.verdicts.items() if at):
                steps[int(verdict.worker)] = min(verdict.step, steps.get(int(verdict.worker), verdict.step))
        return steps


def _with_topology(name: str, settings: RunSettings, f: int) -> TreeDefence | GossipDefence:
    defence, _, spec = name.partition(TOPOLOGY_SEPARATOR)
    momentum, rule = _split_momentum(defence.strip())
    topology, told = parse_topology(spec), f if Rule(rule).needs_f else None
    plan = topology.plan(topology.simulated_hosts(settings.workers))
    given = settings.iid, momentum or 0.0, settings.seed
    fitted = fit_settings(check_settings(settings.workers, rule, told, "exclude", *given, {}), topology, plan)
    report = tolerance_report(topology, plan, fitted)
    return (
        GossipDefence(name, plan, fitted, report)
        if isinstance(plan, Graph)
        else TreeDefence(name, plan, fitted, report)
    )


def make_defence(name: str, settings: RunSettings, f: int | None = None) -> Defence | GossipDefence:
    """A fresh defence for one run. `f` is by default the number of attackers in `settings`."""
    if name == UNDEFENDED:
        return PlainMean()
    make = _with_topology if TOPOLOGY_SEPARATOR in name else GuardDefence
    return make(name, settings, settings.attackers if f is None else f)


def _split_momentum(name: str) -> tuple[float | None, str]:
    match = re.fullmatch(r"\s*(momentum\s*(?:\([^)]*\))?)\s*\+(.*)", name, re.DOTALL)
    if not match:
        return None, name
    options = parse_call(match[1])[1]
    beta = options.pop("beta", DEFAULT_MOMENTUM)
    if options:
        raise unknown("option of momentum", next(iter(options)), ["beta"])
    if type(beta) not in (int, float) or not 0 <= beta < 1:
        raise ConfigError(f"The beta of momentum must be at least 0 and below 1, not {beta!r}.")
    return beta, match[2].strip()
