"""Has all ranks recompute the batch behind a gross outlier, its own rank included, and acts on the cause."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from gradward._base.text import listed
from gradward._core import (
    EXPLANATIONS,
    Cause,
    Engine,
    PendingStep,
    Proof,
    ReplayStats,
    faulty_sizes,
    find_cause,
    is_due,
)
from gradward._distributed.batches import Batches
from gradward._distributed.modes.replay.comparison import CrossReplay

_UNSTABLE = 0.5  # A gradient that rounding moves by this share may be an outlier on one healthy device alone.
_EACH_REPORTED, _MOST_SAMPLES, _SHOWN = 16, 1024, 3


class Diagnosis:
    """All ranks call it at once, and find the same causes."""

    def __init__(self, stats: ReplayStats, batches: Batches, has_drifted: Callable[[int], bool]) -> None:
        self._stats, self._batches, self._has_drifted = stats, batches, has_drifted
        self._counts: Counter[tuple[int, Cause]] = Counter()

    def run(
        self, engine: Engine, step: PendingStep, suspects: Iterable[int], replays: Callable[[], CrossReplay]
    ) -> list[Proof]:
        """Excuses the suspects whose data are the cause, and returns the proofs of faulty devices."""
        roster, measured, proofs = engine.roster, step.measured, list[Proof]()
        if not (suspects := [rank for rank in suspects if rank not in roster.verdicts]):
            return proofs
        unproven = ~roster.flags(roster.proven)
        majority = int(np.count_nonzero(unproven)) // 2 + 1
        ranks = np.flatnonzero(measured.present & unproven).tolist()
        if len(ranks) <= majority or not self._stats.working:
            return proofs
        cross, names = replays(), list(engine.parameters or ())
        for suspect in suspects:
            places, peers = faulty_sizes(measured, suspect), [rank for rank in ranks if rank != suspect]
            cause = find_cause(*cross.sizes(suspect, ranks, places), suspect, majority)
            if cause == "device" and (
                self._has_drifted(suspect) or cross.rounding_error(suspect, peers) >= _UNSTABLE
            ):
                cause = "unknown"
            what = "a gross outlier" if measured.finite[suspect] else "not finite"
            self._report(engine, suspect, cause, what)
            if cause == "data":
                engine.excuse(step, suspect)
            elif cause == "device":
                affected = tuple(dict.fromkeys(names[place % len(names)] for place in places))[:_SHOWN]
                reason = f"its gradient is {what}: {EXPLANATIONS[cause]}"
                proofs.append(Proof(suspect, self._stats.since(engine, suspect), "device", reason, affected))
            else:
                roster.remarks[suspect] = EXPLANATIONS[cause]
        return proofs

    def _report(self, engine: Engine, suspect: int, cause: Cause, what: str) -> None:
        self._counts[suspect, cause] += 1
        if (count := self._counts[suspect, cause]) > _EACH_REPORTED and not is_due(count):
            return
        step, who = engine.steps, engine.roster.format_names([suspect])
        message = f"At step {step}, the gradient of worker {who} was {what}: {EXPLANATIONS[cause]}."
        samples = self._batches.samples_of(suspect, engine.n, step) if cause == "data" else None
        if samples:
            message += f" That batch holds samples {listed(samples)}."
        data = {"cause": cause, "count": count, "samples": samples and samples[:_MOST_SAMPLES]}
        engine.roster.emit("recomputed", step, message, [suspect], data)
