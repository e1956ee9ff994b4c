"""The settings of one run, and what came of it."""

import math
from dataclasses import dataclass

from gradward._base.errors import ConfigError

NO_ATTACK = "none"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The cluster and its data. The seed fixes the first weights, the shards, the batches and who attacks."""

    workers: int = 16
    attackers: int = 3
    steps: int = 600
    batch: int = 32
    dirichlet: float | None = None
    iid: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in (("workers", 1), ("attackers", 0), ("steps", 1), ("batch", 1), ("seed", 0)):
            if getattr(self, name) < least:
                raise ConfigError(f"{name} must be at least {least}, not {getattr(self, name)}.")
        if self.attackers >= self.workers:
            raise ConfigError(
                f"{self.attackers} attackers among {self.workers} workers leave nobody honest. "
                "Use fewer attackers or more workers."
            )
        if self.dirichlet is not None and not 0 < self.dirichlet < math.inf:
            raise ConfigError(f"dirichlet must be a positive number, such as 0.5, not {self.dirichlet}.")


@dataclass(frozen=True, kw_only=True)
class Record:
    """One run's result. Shares are fractions, and steps count from 0."""

    task: str
    attack: str
    defence: str
    settings: Settings
    accuracy: float
    backdoor: float | None
    """The backdoor's success, for attacks that plant one and, as their baseline, for no attack."""
    attackers: tuple[int, ...]
    start: int
    """The step at which the attack began."""
    named: tuple[tuple[int, int], ...]
    """Each named worker, with the step at which it was named."""
    honest_left_out: float
    attackers_left_out: float
    """These two are shares of worker-steps."""
    ended: str | None = None
    """Why the run ended early, if it did."""
    warnings: tuple[str, ...] = ()

    @property
    def delays(self) -> list[int]:
        """For each attacker that was named while attacking, how many attacking steps it took."""
        return [
            step - self.start + 1 for who, step in self.named if who in self.attackers and step >= self.start
        ]

    @property
    def steps_to_name(self) -> int | None:
        """Attacking steps until the last attacker was named. None if any never was."""
        return max(self.delays) if self.attackers and len(self.delays) == len(self.attackers) else None

    @property
    def honest_named(self) -> int:
        """How many workers were named without having attacked."""
        return len(self.named) - len(self.delays)
