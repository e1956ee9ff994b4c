"""A rule as users give it: a chain of stages that ends in an aggregator, with its options."""

import contextlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gradward._base.errors import ConfigError, unknown
from gradward._base.options import MAX_LENGTH, is_number, parse_call, whole_number
from gradward._core.aggregation.catalogue import RULES, STAGES, WHOLE_OPTIONS, RuleInfo
from gradward._core.aggregation.rows import Rows, RuleContext
from gradward._core.aggregation.rules.spectral import searchable
from gradward._core.arrays import Flags

# The static rules compare every worker with every other. A guard with rule auto does not.
MAX_WORKERS, MOST_GUARDED = 1024, 16384


@dataclass(frozen=True)
class _Link:
    """One stage or the aggregator of a chain, with the options that the user gave it."""

    name: str
    options: tuple[tuple[str, Any], ...]

    @property
    def info(self) -> RuleInfo:
        return RULES.get(self.name) or STAGES[self.name]

    def __str__(self) -> str:
        options = ", ".join(f"{key}={value!r}" for key, value in self.options)
        return f"{self.name}({options})" if options else self.name


@dataclass(frozen=True, init=False, repr=False)
class Rule:
    """A Byzantine-robust way to turn n gradients into one, for example `Rule("nnm+trimmed_mean", f=3)`.

    `f` is the most workers that may be bad. Options go in the name, as in `"clip(radius=2)+mean"`, or are
    keywords here. A rule is a frozen value: it holds no state and can be shared.
    """

    _chain: tuple[_Link, ...]
    f: int | None

    def __init__(self, name: str, f: int | None = None, **options: Any) -> None:
        object.__setattr__(self, "_chain", _with_options(_parse(name), options))
        object.__setattr__(self, "f", None if f is None else whole_number("f", f, least=0))

    def __repr__(self) -> str:
        return f"Rule({self.name!r})" if self.f is None else f"Rule({self.name!r}, f={self.f})"

    @property
    def name(self) -> str:
        return "+".join(map(str, self._chain))

    @property
    def needs_f(self) -> bool:
        return any(link.info.needs_f for link in self._chain)

    @property
    def needs_reference(self) -> bool:
        return rule_uses(self, "fltrust")

    def needs(self, f: int) -> int:
        """The fewest workers with which this rule withstands `f` bad ones."""
        least = 1
        for link in reversed(self._chain):
            least = link.info.needs(f, least, dict(link.options))
        return least

    def check(self, n: int) -> int:
        """The number of bad workers withstood among `n`. Raises `ConfigError` if the rule cannot run."""
        most = MOST_GUARDED if self.name in ("auto", "mean") else MAX_WORKERS
        if not 1 <= n <= most:
            advice = " Use rule auto in a guard." * (most < n <= MOST_GUARDED)
            raise ConfigError(f"Rule {self.name} handles 1 to {most} workers, not {n}.{advice}")
        if self.f is None and self.needs_f:
            raise ConfigError(
                f"Rule {self.name} needs f, the most workers that may be bad. {self._advice(n)}"
            )
        f = self.f if self.f is not None else max_tolerance(self, n)
        if self.needs(f) > n:
            raise ConfigError(
                f"Rule {self.name} with f={f} needs at least {self.needs(f)} workers, and there are {n}. "
                f"{self._advice(n)}"
            )
        if not self._is_affordable(n, f):
            raise ConfigError(
                f"Rule {self.name} tries every subset of the gradients, which for {n} workers and f={f} "
                f"would stall each step. {self._advice(n)} Rules caf and multi_krum have no such limit."
            )
        own = dict(self._chain[-1].options).get("own", 0)
        if own >= n:
            raise ConfigError(f"own={own} is no position among {n} workers. Use 0 to {n - 1}.")
        return f

    def _is_affordable(self, n: int, f: int) -> bool:
        for link in self._chain:
            if link.name == "bucketing":
                n = -(-n // dict(link.options).get("s", 2))
        return not self._chain[-1].info.exhaustive or searchable(n, f)

    def _advice(self, n: int) -> str:
        if self.needs(0) > n:
            return f"It cannot run on fewer than {self.needs(0)} workers; rules auto and median can."
        return f"With {n} workers, f can be at most {max_tolerance(self, n)}."


# What the rest of gradward asks of a rule. These are functions because Rule's methods are public.


def run_rule(rule: Rule, rows: Rows, context: RuleContext) -> torch.Tensor:
    """The aggregate of `rows`, for this shard's columns."""
    result: Any = rows
    for link in rule._chain:
        result = link.info.apply(result, context, **dict(link.options))
    vector: torch.Tensor = result
    return vector


def reads_distances(rule: Rule) -> bool:
    """Whether the rule begins by measuring the distance between every two rows."""
    return rule._chain[0].info.first_pass == "distances"


def finite_rows(rule: Rule, rows: Rows) -> Flags:
    """Which rows are finite, from the pass that the rule would begin with anyway."""
    if reads_distances(rule):
        rows.distances()
    return np.isfinite(rows.norms().value)


def max_tolerance(rule: Rule, n: int) -> int:
    """The largest minority that the rule withstands among `n` workers, or 0 if it cannot run on them."""
    most = 0
    for f in range((n + 1) // 2):
        if rule.needs(f) > n or not rule._is_affordable(n, f):
            break
        most = f
    return most


def rule_uses(rule: Rule, name: str) -> bool:
    """Whether the stage or aggregator `name` is in the rule's chain."""
    return any(link.name == name for link in rule._chain)


def aggregator_name(rule: Rule) -> str:
    """The name of the rule's last link, without options."""
    return rule._chain[-1].name


def takes_weights(rule: Rule) -> bool:
    """Whether the rule honours a weight for each worker."""
    return all(link.name in ("auto", "mean", "clip") for link in rule._chain)


def is_coordinate_wise(rule: Rule) -> bool:
    """Whether the rule treats each column by itself, and so needs one pass and no sums across shards."""
    return rule._chain[0].info.first_pass == "columns"


def resolve_rule(
    rule: Rule | str, f: int | None, options: dict[str, Any], keywords: Iterable[str] = ()
) -> Rule:
    """The one rule meant by a function's arguments. `keywords` are its other ones, for suggestions."""
    if isinstance(rule, Rule):
        if f is not None and rule.f is not None and f != rule.f:
            raise ConfigError(f"f={f} contradicts {rule!r}. Give f in one place.")
        f = rule.f if f is None else f
        rule = rule.name
    _with_options(_parse(rule), options, keywords)
    return Rule(rule, f, **options)


def _parse(text: object) -> tuple[_Link, ...]:
    if not isinstance(text, str):
        raise ConfigError(
            f"A rule is a name such as 'median', or a gradward.Rule, not {type(text).__name__}."
        )
    if len(text) > MAX_LENGTH:
        raise ConfigError(f"A rule has at most {MAX_LENGTH} characters, not {len(text)}.")
    calls = [parse_call(part) for part in re.split(r"\+(?![^(]*\))", text)]
    for position, (name, _) in enumerate(calls):
        last = position == len(calls) - 1
        if name in STAGES and last:
            raise ConfigError(f"{name} is a stage, and a rule must follow it, as in '{name}+median'.")
        if name in RULES and not last:
            raise ConfigError(f"{name} is a rule and must come last. Stages are: {', '.join(STAGES)}.")
        if name not in RULES and name not in STAGES:
            raise unknown("rule", name, RULES) if last else unknown("stage", name, STAGES)
    names = [name for name, _ in calls]
    if "auto" in names and len(names) > 1:
        raise ConfigError("auto takes no stages. Use it alone, or end the chain in a static rule.")
    if "monna" in names and "bucketing" in names:
        raise ConfigError(
            "monna needs one worker's own gradient, which bucketing mixes away. Drop one of the two."
        )
    return tuple(_with_options((_Link(name, ()),), options)[0] for name, options in calls)


def _with_options(
    chain: tuple[_Link, ...], options: dict[str, Any], keywords: Iterable[str] = ()
) -> tuple[_Link, ...]:
    links = list(chain)
    for key, value in options.items():
        takers = [position for position, link in enumerate(links) if key in link.info.options]
        name = "+".join(link.name for link in links)
        if not takers:
            known = [*keywords, *(option for link in links for option in link.info.options)]
            if key == "f" or not known:
                advice = "Give f as an argument of its own." if key == "f" else "It takes none."
                raise ConfigError(f"Rule {name} has no option {key!r}. {advice}")
            raise unknown(f"option for rule {name}:", key, known)
        link = links[takers[0]]
        if len(takers) > 1 or key in dict(link.options):
            raise ConfigError(f"{key} is ambiguous in {name}. Give it in one place: {link.name}({key}=...).")
        if value is not None:
            links[takers[0]] = replace(
                link, options=tuple(sorted((*link.options, (key, _checked(key, value)))))
            )
    return tuple(links)


def _checked(key: str, value: Any) -> float:
    if key in WHOLE_OPTIONS:
        number = whole_number(key, value, WHOLE_OPTIONS[key])
        if key != "seed" and number >= 2**63:
            raise ConfigError(f"{key} must be below 2**63.")
        return number
    if is_number(value):
        with contextlib.suppress(OverflowError):
            if 0 < float(value) < math.inf:
                return float(value)
    raise ConfigError(f"{key} must be a finite number above 0, not {value!r}.")
