"""A guard's configuration, checked once at the start."""

import hashlib
import numbers
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from gradward._base.errors import ConfigError, unknown
from gradward._base.events import Worker
from gradward._base.options import whole_number
from gradward._core.aggregation.rule import MOST_GUARDED, Rule, resolve_rule

Action = Literal["exclude", "watch", "stop"]
_KEYWORDS = (
    "rule",
    "f",
    "action",
    "iid",
    "momentum",
    "seed",
    "run_dir",
    "audit_key",
    "heads_dir",
    "on_event",
)


@dataclass(frozen=True)
class Settings:
    """What a guard was configured with: its workers, its rule, and what it does with a bad worker."""

    workers: tuple[Worker, ...]
    rule: Rule
    tolerance: int
    action: Action
    iid: bool | None
    momentum: float
    seed: int | None
    planned: int | None = None  # How many workers the job is meant for, where they come and go.
    # The terms of `replay` or of `redundancy`, under that keyword. The host carries them out.
    checks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)

    def key(self, shard: int) -> bytes:
        """The secret behind one shard's sketches."""
        if self.seed is None:
            return secrets.token_bytes(32)
        return hashlib.sha256(f"gradward sketch {self.seed} {shard}".encode()).digest()

    def describe(self) -> dict[str, Any]:
        """What must be the same on every rank."""
        return {
            "rule": self.rule.name,
            "f": self.tolerance,
            "action": self.action,
            "iid": self.iid,
            "momentum": self.momentum,
            **self.checks,
        }


def check_settings(
    workers: int | Iterable[Worker],
    rule: Rule | str,
    f: int | None,
    action: Action,
    iid: bool | None,
    momentum: float,
    seed: int | None,
    options: dict[str, Any],
    more_keywords: tuple[str, ...] = (),
) -> Settings:
    names = _names(workers)
    chosen = resolve_rule(rule, f, options, tuple(dict.fromkeys([*_KEYWORDS, *more_keywords])))
    tolerance = chosen.check(len(names))
    if action not in get_args(Action):
        raise unknown("action", action, get_args(Action))
    if not isinstance(iid, bool | None):
        raise ConfigError(f"iid must be True, False or None, not {iid!r}.")
    if isinstance(momentum, bool) or not isinstance(momentum, numbers.Real) or not 0 <= momentum < 1:
        raise ConfigError(f"momentum must be at least 0 and below 1, such as 0.9, not {momentum!r}.")
    if momentum and chosen.name == "auto":
        raise ConfigError(
            "Worker momentum is for static rules; auto keeps a history of its own. Leave momentum out, "
            "or choose a rule such as 'nnm+trimmed_mean'."
        )
    seed = None if seed is None else whole_number("seed", seed, least=0)
    return Settings(names, chosen, tolerance, action, iid, float(momentum), seed)


def check_parameters(parameters: object) -> dict[str, int]:
    if (
        not isinstance(parameters, Mapping)
        or not parameters
        or not all(isinstance(name, str) for name in parameters)
    ):
        raise ConfigError(
            "parameters maps each name to its number of columns, as in {'weight': 640, 'bias': 10}."
        )
    return {name: whole_number(f"The size of {name!r}", size, least=0) for name, size in parameters.items()}


def _names(workers: Any) -> tuple[Worker, ...]:
    if isinstance(workers, str | bytes | set | frozenset) or not isinstance(workers, Iterable):
        if not isinstance(workers, numbers.Integral):
            raise ConfigError(
                f"Give the number of workers, or a list of names in the gradients' order, not {workers!r}."
            )
        workers = range(whole_number("The number of workers", workers, least=1))
    names: dict[Worker, None] = {}
    for name in workers:
        if len(names) == MOST_GUARDED:
            raise ConfigError(f"gradward handles 1 to {MOST_GUARDED} workers, and more were given.")
        if isinstance(name, bool) or not isinstance(name, str | numbers.Integral):
            raise ConfigError(f"A worker's name is a string or a whole number, not {name!r}.")
        if name in names:
            raise ConfigError(f"Worker {name!r} is listed twice. Each worker needs a name of its own.")
        names[str(name) if isinstance(name, str) else int(name)] = None
    return tuple(names)
