"""What stands between the rows and the optimizer."""

import re
from collections.abc import Collection, Mapping
from typing import Protocol

from torch import Tensor

from gradward._arena.record import Settings
from gradward._errors import ConfigError, unknown
from gradward._spec import parse_call

UNDEFENDED = "mean"
DEFAULT_MOMENTUM = 0.9


class Defence(Protocol):
    """The state of one defence through one run. `reference` is a trusted gradient, if it needs one."""

    name: str
    needs_reference: bool

    def step(self, rows: Tensor, reference: Tensor | None) -> tuple[Tensor, Collection[int]]:
        """The update, and the workers left out of it."""

    def probe(self, rows: Tensor, reference: Tensor | None) -> Tensor:
        """The update that `step` would give, with no change of state."""

    def named(self) -> Mapping[int, int]:
        """The step at which each named worker was named."""


class PlainMean:
    """Stock DDP: no screening, no detection."""

    name = UNDEFENDED
    needs_reference = False

    def step(self, rows: Tensor, reference: Tensor | None) -> tuple[Tensor, Collection[int]]:
        return rows.mean(0), ()

    def probe(self, rows: Tensor, reference: Tensor | None) -> Tensor:
        return rows.mean(0)

    def named(self) -> Mapping[int, int]:
        return {}


class Guarded:
    """A real `Guard`. `name` is a rule, which `momentum+` or `momentum(beta=0.99)+` may precede.

    Only a rule that needs `f` is told it.
    """

    def __init__(self, name: str, settings: Settings, f: int) -> None:
        from gradward import Guard, Rule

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

    def step(self, rows: Tensor, reference: Tensor | None) -> tuple[Tensor, Collection[int]]:
        step = self.guard.step(rows, reference=reference)
        return step.update, [int(worker) for worker in step.excluded]

    def probe(self, rows: Tensor, reference: Tensor | None) -> Tensor:
        return self.guard._rehearse(rows, reference=reference)

    def named(self) -> Mapping[int, int]:
        return {int(worker): verdict.step for worker, verdict in self.guard.named.items()}


def make_defence(name: str, settings: Settings, f: int | None = None) -> Defence:
    """A fresh defence for one run. `f` is by default the number of attackers in `settings`."""
    if name == UNDEFENDED:
        return PlainMean()
    return Guarded(name, settings, settings.attackers if f is None else f)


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
