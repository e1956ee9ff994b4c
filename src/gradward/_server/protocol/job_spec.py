"""A job's size, tolerance and quorum, and the settings that secure aggregation rules out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.text import plural
from gradward._core import Rule, max_tolerance, rule_uses

COMPARABLE_GROUPS = 3  # The fewest masked groups among which a bad one stands out.
LEAST_SIZE, MOST_SIZE = 2, 32  # Of a masked group.
_INCOMPATIBLE = {
    "replay": "an audit compares one worker's gradient with its replay",
    "[weights]": "a weight applies to one worker's gradient",
    "guard.momentum": "it averages one worker's gradients",
}


@dataclass(frozen=True)
class JobSpec:
    """What the operator has fixed about a job: its workers, steps, tolerance and timing."""

    planned: int  # Workers that the job is meant for.
    steps: int
    f: int
    quorum: int
    deadline: float = 60.0
    grace: float | None = None  # How long a step stays open once it has its quorum.
    local_steps: int = 1
    listed: tuple[str, ...] = ()  # If any are, no other name is a worker.
    operators: frozenset[str] = frozenset()
    decoys: frozenset[str] = frozenset()
    weights: Mapping[str, float] = field(default_factory=dict)
    group_size: int = 0  # If gradients are masked in groups. Then f and the quorum count groups.


def tolerance_and_quorum(rule: Rule, planned: int, quorum: int | None) -> tuple[int, int]:
    """f and the quorum: any that many gradients hold an honest majority, and are enough for the rule."""
    rule.check(planned)
    if rule_uses(rule, "monna"):
        raise ConfigError(
            "Rule monna is for a worker that trusts its own gradient. A server has none: try nnm+mean."
        )
    least = max(rule.needs(rule.f or 0), 2 * (rule.f or 0) + 1)
    if least > planned:
        raise ConfigError(
            f"guard.f = {rule.f} leaves no honest majority among {planned} workers. "
            f"Use at most {(planned - 1) // 2}."
        )
    if quorum is None:
        # Without f, a third may be silent and the steps still close.
        quorum = max(least, planned - (planned - 1) // 3 if rule.f is None else planned // 2 + 1)
    elif not least <= quorum <= planned:
        raise ConfigError(
            f"quorum must be from {least}, which rule {rule.name} needs with f = {rule.f or 0}, to the "
            f"{planned} workers, not {quorum}."
        )
    return max_tolerance(rule, quorum) if rule.f is None else rule.f, quorum


def check_group_size(size: Any, name: str) -> int:
    if type(size) is not int or not LEAST_SIZE <= size <= MOST_SIZE:
        raise ConfigError(
            f"{name} is the number of workers in a group, from {LEAST_SIZE} to {MOST_SIZE}, such as 3, not "
            f"{size!r:.80}."
        )
    return size


def incompatible(setting: str) -> ConfigError:
    """The error for a setting that needs single workers' gradients, which masks hide."""
    return ConfigError(
        f"secure_groups cannot go with {setting}: {_INCOMPATIBLE[setting]}, and masks leave the server "
        "only the sums of groups. Drop one of the two."
    )


def group_limits(rule: Rule, planned: int, size: int, quorum: int | None) -> tuple[int, int]:
    """f and the quorum, both in groups. Unless the operator sets either, one dropout stalls no step."""
    if planned < size:
        raise ConfigError(f"Groups of {size} need {size} workers or more, and there are {planned}.")
    try:
        f, needed = tolerance_and_quorum(rule, planned // size, quorum)
    except ConfigError as error:
        raise ConfigError(
            f"{planned} workers make {plural(planned // size, 'group')} of {size}, and the rule takes each "
            f"group for one worker. {error}"
        ) from None
    if quorum is None and rule.f is None:
        # Two groups withstand no more than one does, so then one is enough.
        needed = min(needed, max((planned - 1) // size if planned >= 3 * size else 1, rule.needs(0)))
        f = max_tolerance(rule, needed)
    return f, needed


def masking_gaps(spec: JobSpec, holds_ca: bool) -> list[str]:
    """What a masked job does not protect against, for the summary."""
    size, groups = spec.group_size, spec.planned // spec.group_size
    found = [
        f"The sum of each group of {size} or more: the server sees it, and one gradient if the rest of that "
        "group collude with it.",
        "Small values that Adam amplifies: under masks the guard does not read the optimizer's state.",
    ]
    if holds_ca:
        found.append(
            "Privacy from a hostile server: with tls.authority it can make up a worker's whole group."
        )
    if spec.quorum < COMPARABLE_GROUPS:
        found.append(
            f"A bad gradient in a step with fewer than 3 complete groups. There are {groups}, and a step "
            f"needs {spec.quorum}."
        )
    return found
