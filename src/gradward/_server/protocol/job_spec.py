"""What the operator has fixed about a job, and the quorum that follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gradward._base.errors import ConfigError
from gradward._core.aggregation.rule import Rule, max_tolerance, rule_uses

COMPARABLE_GROUPS = 3  # The fewest masked groups among which a bad one stands out.


@dataclass(frozen=True)
class JobSpec:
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
    group_size: int = 0  # If rows are masked in groups. Then f and the quorum count groups.


def tolerance_and_quorum(rule: Rule, planned: int, quorum: int | None) -> tuple[int, int]:
    """Any `quorum` rows hold an honest majority, and enough for the rule, while at most f workers are bad."""
    rule.check(planned)
    if rule_uses(rule, "monna"):
        raise ConfigError(
            "Rule monna is for a worker that trusts its own row. A server has none: try nnm+mean."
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
