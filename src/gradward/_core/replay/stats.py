"""Counts what replay audits have found, and words their proofs and failures."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.events import Worker
from gradward._base.text import plural, printable
from gradward._core.guard.engine import Engine
from gradward._core.guard.step import Proof
from gradward._core.replay.differences import format_difference

# The first steps are always audited, so that a wrong function shows at once. The second catches one that
# counts the steps in its own way.
_FIRST_AUDITS = 2
_LIKE_ROUNDING = 0.05
_SHOWN = 3
_CAUSES = (
    "It must give the very loss that the loop does: the same batch for that worker and step, with the same "
    "autocast, micro-batches and divisor, and no random numbers outside the model but those that follow from "
    "the worker and the step. Steps are the guard's, and count from 0 unless its state was loaded."
)


class ReplayStats:
    """The record of a job's replay audits: their number, who last passed when, and whether they work."""

    def __init__(self, share: float, tolerance: float) -> None:
        self.share, self.tolerance = share, tolerance
        self._audited = self._failures = self._rounds = 0
        self.working = True
        self._first: int | None = None
        self._last_passed: dict[Worker, int] = {}  # The latest step at which each worker passed.

    @property
    def in_first_audits(self) -> bool:
        return self._rounds < _FIRST_AUDITS

    def restart(self) -> None:
        self._rounds, self._first, self._last_passed = 0, None, {}

    def record(self, engine: Engine, audited: int, passed: Collection[int]) -> None:
        """Counts one step's audits. `passed` are the positions of the workers that matched."""
        self._first = engine.steps if self._first is None else self._first
        self._audited, self._rounds, self.working = self._audited + audited, self._rounds + 1, True
        self._last_passed |= dict.fromkeys(engine.roster.names(passed), engine.steps)

    def record_failure(
        self, engine: Engine, gaps: Collection[float], count: int, last_error: str | None
    ) -> None:
        """Half of the `count` gradients or more were not matched, so it is the function that is wrong.

        That is an error at the start. Later it is not worth the job, which has its other defences.
        """
        step, typical = engine.steps, statistics.median_low(gaps)
        message = f"At step {step}, replay could not repeat {len(gaps)} of {count} gradients"
        message += f", which it missed by {format_difference(typical)} or so" * math.isfinite(typical)
        message += ", on weights where the optimizer would amplify that" * (typical <= self.tolerance)
        message += f". Nobody is named for that. {printable(last_error) if last_error else _CAUSES}"
        if typical < _LIKE_ROUNDING:
            message += f" If it is only rounding, raise replay_tolerance from {self.tolerance:g}."
        if self.in_first_audits and engine.settings.action != "watch":
            raise ConfigError(f"{message} No update was made.")
        self._failures, self._rounds, self.working = self._failures + 1, self._rounds + 1, False
        if self._failures.bit_count() == 1:  # At the first, second, fourth and so on.
            engine.roster.emit("replay_failed", step, f"{message} Until that changes, audits prove nothing.")

    def proof(
        self, engine: Engine, position: int, gap: float, limit: float, by: str, affected: tuple[str, ...]
    ) -> Proof:
        reason = (
            f"its gradient is {format_difference(gap)} away from what {by} computed from its batch, "
            f"where rounding explains {format_difference(limit)} at most"
        )
        return Proof(position, self.since(engine, position), "replay", reason, affected)

    def proof_by_weight(self, engine: Engine, position: int, counts: Sequence[int], by: str) -> Proof:
        """`counts` are the values in each parameter that rounding does not explain."""
        reason = (
            f"its gradient differs from what {by} computed from its batch on {plural(sum(counts), 'weight')} "
            "that the batch hardly touches, where the optimizer would amplify the change"
        )
        most = Counter(dict(zip(engine.parameters or (), counts, strict=False))).most_common(_SHOWN)
        affected = tuple(name for name, count in most if count)
        return Proof(position, self.since(engine, position), "replay", reason, affected)

    def since(self, engine: Engine, position: int) -> int:
        """It may have cheated at any step since it last passed."""
        passed = self._last_passed.get(engine.settings.workers[position])
        return min(engine.steps, self._first or 0) if passed is None else passed + 1

    def not_covered(self, usual: list[str]) -> list[str]:
        """What a summary lists as not covered."""
        failing = ["Every audit: THE REPLAY FUNCTION DID NOT MATCH THE WORKERS at the last one."]
        return failing * (not self.working) + usual

    def summary(self) -> dict[str, Any]:
        return {
            "share": self.share,
            "tolerance": self.tolerance,
            "audited": self._audited,
            "void_steps": self._failures,
            "working": self.working,
        }
