"""The defences that turn a simulated cluster's gradients into an update: none, a guard, or a topology."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from gradward._base.errors import ConfigError, unknown
from gradward._base.events import Event
from gradward._base.options import parse_call
from gradward._core import (
    Guard,
    Rows,
    Rule,
    Settings,
    StepInputs,
    adam_moments,
    aggregate,
    check_settings,
    first_columns,
)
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
from gradward._sim.arena.baselines import make_baseline
from gradward._sim.arena.records import RunSettings

DEFAULT_MOMENTUM = 0.9
TOPOLOGY_SEPARATOR = "@"  # Between a rule and its topology.


class Defence(Protocol):
    """A defence and its state through one run. `reference` is a trusted gradient, if it needs one."""

    name: str
    needs_reference: bool

    def step(self, gradients: Tensor, reference: Tensor | None) -> tuple[Tensor | None, Collection[int]]:
        """The update, or None to skip the optimizer's step, and the workers left out of it."""

    def probe(self, gradients: Tensor, reference: Tensor | None) -> Tensor:
        """The update that `step` would give, with no change of state."""

    def named(self) -> Mapping[int, int]:
        """The step at which each named worker was named."""


class GuardDefence:
    """A real `Guard` as a defence.

    `name` is a rule, which `momentum+` or `momentum(beta=0.99)+` may precede. Only a rule that needs `f` is
    told it. `events` are those of the latest step.
    """

    def __init__(self, name: str, settings: RunSettings, f: int) -> None:
        iid, rest = _split_iid(name, settings)
        momentum, rule = _split_momentum(rest)
        described = Rule(rule, f=f)
        self.name = name
        self.needs_reference = described.needs_reference
        self.events: tuple[Event, ...] = ()
        self._new_guard = partial(
            Guard,
            settings.workers,
            rule=rule,
            f=f if described.needs_f else None,
            iid=iid,
            seed=settings.seed,
            momentum=momentum or 0.0,
        )
        self.guard = self._new_guard()

    def begin(self, parameters: dict[str, int]) -> None:
        """Start a run on a model whose tensors have these names and sizes."""
        self._new_guard = partial(self._new_guard, parameters=parameters)
        self.guard = self._new_guard()

    def read(self, optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor]) -> None:
        """Let the guard read the optimizer's state, as it does in a job."""
        self.guard.read_moments = partial(adam_moments, [optimizer], first_columns(parameters))

    def copy_guard(self) -> Guard:
        guard = self._new_guard()
        guard.load_state_dict(self.guard.state_dict())
        return guard

    def step(self, gradients: Tensor, reference: Tensor | None) -> tuple[Tensor, Collection[int]]:
        step = self.guard.step(gradients, reference=reference)
        self.events = step.events
        return step.update, [int(worker) for worker in step.excluded]

    def probe(self, gradients: Tensor, reference: Tensor | None) -> Tensor:
        return self.guard.rehearse(gradients, reference=reference)

    def named(self) -> Mapping[int, int]:
        return {int(worker): verdict.step for worker, verdict in self.guard.named.items()}


class TreeDefence:
    """Hierarchical aggregation as a real job runs it, with every group in this process."""

    needs_reference = False

    def __init__(self, name: str, root: Group, settings: Settings, report: dict[str, Any]) -> None:
        self.name, self.report, self._new_engine = name, report, partial(TreeAggregator, root, settings)
        self.begin(None)

    def begin(self, parameters: dict[str, int] | None) -> None:
        self.engine = self._new_engine(parameters)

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
        self.name, self.report, self.graph, self._settings = name, report, graph, settings
        self.begin(None)

    def begin(self, parameters: dict[str, int] | None) -> None:
        self.guards = [
            Guard.around(Neighbourhood(self.graph, worker, self._settings, parameters))
            for worker in range(len(self._settings.workers))
        ]

    def mix(self, worker: int, before: Tensor, weights: Tensor) -> tuple[Tensor, list[int]]:
        """A worker's new weights from everyone's, and the workers that it left out."""
        around = self.graph.around(worker)
        gradients, in_step = [weights[each] for each in around], np.ones(len(around), dtype=bool)
        mixed, outcome = mix_neighbours(self.guards[worker], before, gradients, in_step)
        return mixed, [each for each, weight in zip(around, outcome.weights, strict=True) if not weight]

    def probe(self, gradients: Tensor, victim: int) -> Tensor:
        """Roughly what one worker makes of these gradients: its rule, without its history."""
        return aggregate(gradients[torch.tensor(self.graph.around(victim))], self._settings.rule)

    def named(self) -> Mapping[int, int]:
        """When each was first named by any other worker."""
        steps: dict[int, int] = {}
        for guard in self.guards:
            for verdict in (verdict for at, verdict in guard.engine.roster.verdicts.items() if at):
                steps[int(verdict.worker)] = min(verdict.step, steps.get(int(verdict.worker), verdict.step))
        return steps


def _with_topology(name: str, settings: RunSettings, f: int) -> TreeDefence | GossipDefence:
    defence, _, spec = name.partition(TOPOLOGY_SEPARATOR)
    iid, defence = _split_iid(defence, settings)
    momentum, rule = _split_momentum(defence.strip())
    topology, told = parse_topology(spec), f if Rule(rule).needs_f else None
    plan = topology.plan(topology.simulated_hosts(settings.workers))
    given = iid, momentum or 0.0, settings.seed
    fitted = fit_settings(check_settings(settings.workers, rule, told, "exclude", *given, {}), topology, plan)
    report = tolerance_report(topology, plan, fitted)
    return (
        GossipDefence(name, plan, fitted, report)
        if isinstance(plan, Graph)
        else TreeDefence(name, plan, fitted, report)
    )


def make_defence(name: str, settings: RunSettings, f: int | None = None) -> Defence | GossipDefence:
    """A fresh defence for one run. `f` is by default the number of attackers in `settings`."""
    if TOPOLOGY_SEPARATOR not in name and (baseline := make_baseline(name)):
        return baseline
    make = _with_topology if TOPOLOGY_SEPARATOR in name else GuardDefence
    return make(name, settings, settings.attackers if f is None else f)


def _split_iid(name: str, settings: RunSettings) -> tuple[Any, str]:
    """The guard's `iid` and the name without it: an option, as in `auto(iid=None)`, overrides the run's."""
    match = re.search(r"\biid\s*=\s*[^,)]+,?", name)
    if not match:
        return settings.iid, name
    rest = name[: match.start()] + name[match.end() :]
    return parse_call(f"guard({match[0]})")[1]["iid"], re.sub(r"\(\s*\)", "", rest)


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
