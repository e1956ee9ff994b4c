"""What each topology withstands at the job's size. Every figure comes from the code that enforces it."""

import math
from dataclasses import replace
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.text import plural
from gradward._core import MAX_WORKERS, MOST_GUARDED, RULES, STAGES, check_settings, resolve_rule, rule_uses
from gradward._deploy.checker.context import UNKNOWN, CheckContext, GuardConfig
from gradward._deploy.checker.findings import Location
from gradward._distributed import (
    Topology,
    fit_settings,
    join_groups,
    parse_topology,
    single_workers,
    tolerance_report,
)
from gradward._server import group_limits, tolerance_and_quorum

ASSUMED_WORKERS = 8
_RANKS = "Every rank's process and the network are trusted."
_DIES = "Any rank: its death ends the job. The store's host."
# The trust boundary, the single points of failure and who sees what: without gradward, and with it.
_FACTS = {
    "server": (
        ("The server, every worker and the network are trusted.", "The server. Any one worker's gradient."),
        ("Only the server and the CA are trusted.", "The server, which resumes from its checkpoint."),
        ("The server sees every gradient, and so does the network.", "The server sees every gradient."),
    ),
    "ring": (
        (_RANKS, "Any rank: it can alter every sum, and its death ends the job. The store's host."),
        (f"{_RANKS} With verify=True, only the network is.", _DIES),
        ("A rank sees partial sums, so nobody can be blamed.", "A rank sees 1/n of every gradient."),
    ),
    "hierarchical": (
        (_RANKS, "Any rank. A host's leader speaks for the whole host."),
        (f"{_RANKS} So is a majority on most hosts.", _DIES),
        ("A leader sees its host's gradients.", "A rank sees a share of its own host's gradients."),
    ),
    "tree": (
        (_RANKS, "Any rank. An inner one speaks for its subtree, and the root for all."),
        (f"{_RANKS} So is a majority in most groups.", _DIES),
        ("A parent sees its children's sums.", "A rank sees a share of its groups' rows."),
    ),
    "gossip": (
        ("Every neighbour, and so every rank, and the network are trusted.", "Any rank's weights spread."),
        ("A rank trusts most of its neighbours, and the network.", "None after the start, but for torchrun."),
        ("A rank sees its neighbours' weights.", "A rank sees, and can name, only its neighbours."),
    ),
}


def check_topologies(context: CheckContext, asked: int | None) -> dict[str, Any]:
    """Check each guard's settings, and return the report's ranking of topologies for `asked` workers."""
    sized = max(context.launches, key=lambda launch: launch.workers or 0, default=None)
    launched = sized.workers if sized else None
    # A server's settings have their own number. A call of `protect` gets that of the largest launch.
    n = asked or next((each.workers for each in context.guards if each.workers), launched)
    nodes = sized.nodes if sized and launched == n else None
    for config in context.guards:
        _check_guard(context, config, config.workers or asked or launched, nodes)
    if n and n > MOST_GUARDED:
        context.skip(f"Topologies of {n:,} workers", f"gradward handles up to {MOST_GUARDED:,}")
    size = min(n or ASSUMED_WORKERS, MOST_GUARDED)
    own = next(
        (each for each in context.guards if each.rule and _usable(each, size, nodes)), GuardConfig(Location())
    )
    used = {_family(each.topology) for each in context.guards} | ({"server"} if context.connects else set())
    used = used or ({"ring"} if context.launches else set())
    rows = [_describe(name, own, size, nodes, name in used) for name in _FACTS]
    rows.sort(
        key=lambda row: (-row["with_gradward"]["hostile_processes"], -row["with_gradward"]["withstands"])
    )
    return {
        "workers": size,
        "assumed": n is None,
        "hosts": nodes,
        "rule": own.rule,
        "ranked": [{"rank": rank, **row} for rank, row in enumerate(rows, 1)],
    }


def _describe(name: str, own: GuardConfig, n: int, nodes: int | None, used: bool) -> dict[str, Any]:
    """One topology's entry in the ranking: without gradward, and under the job's `own` guard settings."""

    def side(config: GuardConfig, facts: tuple[str, str], visibility: str) -> dict[str, Any]:
        return {
            "withstands": _tolerance(config, n, nodes) if _usable(config, n, nodes) else 0,
            "trust_boundary": facts[0],
            "single_points_of_failure": facts[1],
            "visibility": visibility,
        }

    plain_facts, guarded_facts, (plain_visibility, visibility) = _FACTS[name]
    config = own if _family(own.topology) == name else replace(own, topology=name, quorum=None)
    if name == "server" and config.group_size:
        visibility = f"The server sees sums of {config.group_size} or more gradients."
    guarded = side(config, guarded_facts, visibility)
    resists_hostile = name == "server" or (name == "ring" and own.verify)
    return {
        "topology": name.replace("server", "parameter server"),
        "used": used,
        "without_gradward": side(GuardConfig(Location(), name, "mean"), plain_facts, plain_visibility),
        "with_gradward": guarded | {"hostile_processes": guarded["withstands"] * resists_hostile},
    }


def _tolerance(config: GuardConfig, n: int, nodes: int | None) -> int:
    """Bad workers in the worst placement. Raises `ConfigError` if the guard would refuse to start."""
    rule, options = config.rule or "auto", _options(config)
    settings = check_settings(n, rule, config.f, "exclude", True, 0.0, None, options)
    if config.topology == "server" and n > MAX_WORKERS:
        raise ConfigError(f"A server handles up to {MAX_WORKERS:,} workers.")
    if config.topology == "server" and config.group_size:
        return group_limits(settings.rule, n, config.group_size, config.quorum)[0]
    if config.topology in ("ring", "server"):
        flat = tolerance_report(Topology("tree"), join_groups(single_workers(n)), settings)["tolerance"]
        served = config.topology == "server"
        return int(min(flat, tolerance_and_quorum(settings.rule, n, config.quorum)[0]) if served else flat)
    topology = parse_topology(config.topology)
    # Where the hosts are not known, they are taken to be of one size, and about as many.
    nodes = nodes or (
        max(k for k in range(1, math.isqrt(n) + 1) if not n % k)
        if topology == Topology("hierarchical")
        else 1
    )
    plan = topology.plan([str(worker * nodes // n) for worker in range(n)])
    return int(tolerance_report(topology, plan, fit_settings(settings, topology, plan))["tolerance"])


def _options(config: GuardConfig) -> dict[str, Any]:
    known = {name for entry in (*RULES.values(), *STAGES.values()) for name in entry.options}
    return {name: value for name, value in config.keywords.items() if name in known}


def _usable(config: GuardConfig, n: int, nodes: int | None) -> bool:
    try:
        _tolerance(config, n, nodes)
    except ConfigError:
        return False
    return True


def _family(topology: str) -> str:
    return topology.partition("(")[0].strip().lower()


def _check_guard(context: CheckContext, config: GuardConfig, n: int | None, nodes: int | None) -> None:
    location = config.location
    if config.rule is None or UNKNOWN in _options(config).values():
        context.skip(
            f"What the guard at {location.file}:{location.line} withstands", "its settings are not constants"
        )
        return
    if location.file is None:  # `read_job` has already checked a running guard.
        return
    try:
        rule = resolve_rule(config.rule, config.f, _options(config), ())
        if rule.name == "mean" or rule_uses(rule, "dnc"):
            context.add("guard-off", "high", location, f"Rule {rule.name} lets any finite gradient through.")
        elif n and n > 1 and not _tolerance(config, n, nodes):
            message = f"With {plural(n, 'worker')}, these settings withstand no bad one."
            context.add("no-tolerance", "medium", location, message)
    except ConfigError as error:
        context.add("no-tolerance", "medium", location, f"The guard would refuse to start. {error}")
