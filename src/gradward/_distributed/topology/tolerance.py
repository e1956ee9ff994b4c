"""How many bad workers a topology withstands under a rule, and which ranks it must trust."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.text import listed, plural
from gradward._core import Engine, Rule, Settings, Summary, max_tolerance, rule_uses
from gradward._distributed.topology.plans import Graph, Group, Plan, Topology

_TREE_TRUST = (
    "No rank leads. Each is trusted to run gradward's code unaltered: it aggregates a share of the columns "
    "in every group that it is in, and passes that share of the update down."
)
_GOSSIP_TRUST = "No rank leads. Each trusts itself, and a majority of itself and its neighbours."


def group_tolerance(rule: Rule, rows: int) -> int:
    """How many of its `rows` gradients one group or neighbourhood is set to withstand."""
    most = max_tolerance(rule, rows)
    return most if rule.f is None else min(rule.f, most)


def worst_placement(plan: Plan, rule: Rule, bad: Collection[int] = ()) -> list[int]:
    """The fewest workers that defeat the plan, in addition to those that are `bad`."""
    if isinstance(plan, Graph):
        return min((_capturing(plan, rule, bad, worker) for worker in range(len(plan.neighbours))), key=len)
    if not plan.children:
        return [worker for worker in plan.members if worker not in bad]
    ways = sorted((worst_placement(child, rule, bad) for child in plan.children), key=len)
    return sorted(worker for way in ways[: group_tolerance(rule, len(ways)) + 1] for worker in way)


def _capturing(graph: Graph, rule: Rule, bad: Collection[int], victim: int) -> list[int]:
    """The fewest further workers that outvote the honest ones around `victim`."""
    rows = (*graph.neighbours[victim], victim)
    honest = [worker for worker in rows if worker not in bad]
    return honest[: max(group_tolerance(rule, len(rows)) + 1 - (len(rows) - len(honest)), 0)]


def single_points_of_failure(plan: Plan, rule: Rule) -> list[int]:
    """The workers of which any one alone defeats the plan."""
    if isinstance(plan, Graph):
        weak = (around for around in plan.neighbours if not group_tolerance(rule, len(around) + 1))
        return sorted({worker for around in weak for worker in around or (0,)})
    if not plan.children:
        return list(plan.members)
    if group_tolerance(rule, len(plan.children)):
        return []
    return sorted(worker for child in plan.children for worker in single_points_of_failure(child, rule))


def fit_settings(settings: Settings, topology: Topology, plan: Plan) -> Settings:
    """`settings` with the plan's tolerance. Raises `ConfigError` if the rule cannot serve it."""
    rule = settings.rule
    if rule.needs_reference:
        raise ConfigError("fltrust needs a trusted gradient, which no rank has. Choose another rule.")
    if "own=" in rule.name:
        raise ConfigError(f"own= names one worker, and each group of {topology} has others. Leave it out.")
    if settings.momentum and isinstance(plan, Graph):
        raise ConfigError("Worker momentum averages gradients, and gossip mixes weights. Leave momentum out.")
    if isinstance(plan, Graph):
        widest, wider = len(plan.around(0)), "more neighbours"
    else:
        widest, wider = max(len(group.children) for group in plan.walk()), "larger groups and more of them"
    if rule.needs(0) > widest:
        raise ConfigError(
            f"Rule {rule.name} needs at least {rule.needs(0)} gradients, and {topology} brings at most "
            f"{widest} together. Use {wider}, or rule auto or median."
        )
    worst = worst_placement(plan, rule)
    if rule.f is not None and len(worst) <= rule.f:
        raise ConfigError(
            f"Under {topology}, rule {rule.name} withstands {plural(len(worst) - 1, 'bad worker')} in the "
            f"worst placement, not f={rule.f}: that many in one place take {rule.needs(rule.f)} gradients. "
            f"Lower f, or use {wider} or another rule."
        )
    return replace(settings, tolerance=len(worst) - 1)


def tolerance_report(topology: Topology, plan: Plan, settings: Settings) -> dict[str, Any]:
    """Plain values, the same in a job's summary, the demo and the arena."""
    rule, workers = settings.rule, settings.workers
    worst, trusted = worst_placement(plan, rule), single_points_of_failure(plan, rule)
    if rule.name == "mean" or rule_uses(rule, "dnc") or settings.action == "watch":  # These bound nothing.
        worst, trusted = [0], list(range(len(workers)))
    return {
        "topology": str(topology),
        "tolerance": len(worst) - 1,
        "worst_placement": [workers[worker] for worker in worst],
        "trusted": [workers[worker] for worker in trusted],
        "trust": _TREE_TRUST if isinstance(plan, Group) else _GOSSIP_TRUST,
    }


def describe_tolerance(found: Mapping[str, Any]) -> str:
    alone = f"that of ranks {listed(found['trusted'])}" if found["trusted"] else "none"
    return (
        f"Topology {found['topology']} withstands {plural(found['tolerance'], 'bad worker')} in the worst "
        f"placement, and is defeated by ranks [{listed(found['worst_placement'])}]. "
        f"Gradients that must be trusted: {alone}. {found['trust']}"
    )


def fit(
    topology: Topology, hosts: Sequence[str], settings: Settings
) -> tuple[Plan, Settings, dict[str, Any]]:
    """The topology's plan for workers on those hosts, the settings under it, and what it withstands."""
    plan = topology.plan(hosts)
    settings = fit_settings(settings, topology, plan)
    return plan, settings, tolerance_report(topology, plan, settings)


def warn_if_unprotected(engine: Engine, withstood: dict[str, Any]) -> None:
    if not withstood["tolerance"] and engine.n >= 3 and engine.settings.action != "watch":
        engine.roster.emit("no_majority", 0, f"THE JOB IS NOT PROTECTED. {describe_tolerance(withstood)}")


class TopologySummary(Summary):
    """A guard's summary, with a line on what its topology withstands."""

    def __str__(self) -> str:
        first, _, rest = super().__str__().partition("\n")
        return "\n".join([first, describe_tolerance(self), rest])
