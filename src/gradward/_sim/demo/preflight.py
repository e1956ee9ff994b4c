"""Refuses a demo that cannot work, before any process starts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError, unknown
from gradward._core import Rule, check_settings, check_share
from gradward._distributed import fit_settings, parse_topology, tolerance_report
from gradward._server import check_group_size, group_limits, incompatible, tolerance_and_quorum
from gradward._sim.attacks import make_attack
from gradward._sim.datasets import load_dataset
from gradward._sim.demo.plan import MAX_WORKERS, SHAPES, TOPOLOGIES, DemoPlan
from gradward._sim.demo.task import privacy_parameters

MAX_STEPS = 100_000


def check_plan(plan: DemoPlan) -> DemoPlan:
    """`plan` with `f` filled in where the rule needs it. Raises ConfigError if it cannot run."""
    if plan.topology not in TOPOLOGIES and not plan.shape:
        raise unknown("topology", plan.topology, [*TOPOLOGIES, *SHAPES])
    _within("--workers", plan.workers, 1, MAX_WORKERS)
    _within("--steps", plan.steps, 1, MAX_STEPS)
    _check_minority(plan)
    _check_replay(plan)
    _check_groups(plan)
    make_attack(plan.attack, seed=plan.seed)
    rule = Rule(plan.rule)
    if rule.needs_reference and plan.topology != "server":
        raise ConfigError(
            f"Rule {plan.rule} needs a trusted gradient, which no rank of a job has. "
            "Choose another, such as auto or median, or use --topology server."
        )
    if plan.f is None and rule.needs_f:
        plan = replace(plan, f=plan.attackers)
    Rule(plan.rule, f=plan.f).check(plan.workers)
    if plan.secure_groups:
        group_limits(Rule(plan.rule, f=plan.f), plan.workers, plan.secure_groups, None)
    elif plan.topology == "server":
        tolerance_and_quorum(Rule(plan.rule, f=plan.f), plan.workers, None)
    plan_tolerance(plan)
    # Loading proves the files good, and has any download happen once rather than in every worker.
    data = load_dataset(plan.dataset, None if plan.data_dir is None else Path(plan.data_dir))
    if plan.epsilon is not None:
        privacy_parameters(plan, data)
    return plan


def plan_tolerance(plan: DemoPlan) -> dict[str, Any] | None:
    """What the plan's groups or neighbourhoods withstand, if it has any."""
    if not plan.shape:
        return None
    topology = parse_topology(plan.topology)
    laid_out = topology.plan(topology.simulated_hosts(plan.workers))
    settings = check_settings(plan.workers, plan.rule, plan.f, "exclude", True, 0.0, None, {})
    return tolerance_report(topology, laid_out, fit_settings(settings, topology, laid_out))


def _within(option: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise ConfigError(f"{option} must be from {least} to {most:,}, not {value}.")


def _check_replay(plan: DemoPlan) -> None:
    if plan.replay is None:
        return
    check_share(plan.replay, "--replay")
    if plan.topology not in ("ddp", "server") or plan.workers < 3:
        raise ConfigError("--replay needs --topology ddp or server, and 3 workers or more.")


def _check_groups(plan: DemoPlan) -> None:
    if plan.secure_groups is None:
        return
    size = check_group_size(plan.secure_groups, "--secure-groups")
    if plan.topology != "server":
        raise ConfigError("--secure-groups needs --topology server, which is where gradients are masked.")
    if plan.replay:
        raise incompatible("replay")
    if plan.attackers and plan.workers < (needed := (2 * plan.attackers + 1) * size):
        raise ConfigError(
            f"Each attacker spoils its group of {size}, and most groups must stay honest. For --attackers "
            f"{plan.attackers} that takes {needed} workers, not {plan.workers}."
        )


def _check_minority(plan: DemoPlan) -> None:
    most = (plan.workers - 1) // 2
    if plan.attackers < 0:
        raise ConfigError(f"--attackers must be 0 or more, not {plan.attackers}.")
    if plan.attackers > most:
        needed = 2 * plan.attackers + 1
        more_workers = f", or --workers {needed} or more" if needed <= MAX_WORKERS else ""
        raise ConfigError(
            f"Attackers must be a minority, and {plan.attackers} of {plan.workers} is not: no rule could "
            f"tell which side is honest. Use --attackers {most}{' or fewer' if most else ''}{more_workers}."
        )
