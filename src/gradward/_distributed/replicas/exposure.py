"""Whether a named worker's bad gradients are in the model, and since when.

A worker that turns loud is left out from its first bad step, which leaves nothing to undo. One that is found
by the detector's averages has counted for some time before it was suspect.
"""

import numpy as np

from gradward._base.events import Verdict
from gradward._core.guard.engine import Engine
from gradward._core.guard.step import Outcome

_MARGIN = 100  # Twice what the detector's slowest average remembers.
_NOT_GRADIENTS = ("overflow", "weights")
_ISOLATED = ("bursts", "not_finite")  # The gradients in between were like anyone's.
# Where data may differ, a quiet attacker is only weighted down. This much of that, on average, is a sign.
_DISCOUNTED, _DECAY = 0.2, 0.95


class Exposure:
    def __init__(self, n: int, first: int) -> None:
        self._first = first
        self._counted = np.full(n, -1)  # The last step in which each worker's gradient had a say,
        self._unbounded = np.full(n, -1)  # and in which one that was far off had.
        self._abrupt = np.full(n, -1)  # The start of its last suspicion that came without warning,
        self._gradual = np.full(n, -1)  # and of the last that built up.
        self._discount = np.zeros(n)

    def note(self, engine: Engine, outcome: Outcome, step: int) -> bool:
        """Returns whether a suspect's gradient has counted in full, as under rule `mean`."""
        counted, seen = outcome.weights > 0, outcome.measured.assessment
        if seen is None:
            self._counted[counted] = step
            return False
        workers, out, loud = seen.workers, seen.weights == 0, seen.outlying | seen.jumped
        begins = out & (engine.detector.counts.since[workers] == step)
        abrupt = loud & (self._discount[workers] < _DISCOUNTED)
        self._abrupt[workers[begins & abrupt]] = self._gradual[workers[begins & ~abrupt]] = step
        self._discount[workers[~out]] += (1 - _DECAY) * (1 - seen.weights - self._discount[workers])[~out]
        if engine.settings.rule.name != "mean":  # The other rules outvote what the detector would leave out.
            counted[workers[out]] = False
        self._counted[counted] = step
        self._unbounded[workers[out & loud & counted[workers]]] = step
        return bool((out & counted[workers]).any())

    def clean_step(self, position: int, verdict: Verdict) -> int | None:
        """The last step that this worker is unlikely to have spoilt, or None if it has spoilt none."""
        since = verdict.since
        if verdict.kind in _NOT_GRADIENTS:
            return None
        counted = self._counted[position] >= since and verdict.kind not in _ISOLATED
        if self._abrupt[position] == since > self._gradual[position]:
            return since if counted or self.is_wrecked_by(position, verdict) else None
        # A suspicion from before a restart may have built up too.
        unknown = since < self._first and verdict.kind not in _ISOLATED
        if counted or unknown or self._gradual[position] == since:
            return _before(since, verdict.step)
        return None

    def is_wrecked_by(self, position: int, verdict: Verdict) -> bool:
        return bool(self._unbounded[position] >= verdict.since)

    @staticmethod
    def suspects(engine: Engine, step: int) -> list[int]:
        """For each present suspect, the earliest step that a verdict now could ask for."""
        case = engine.detector.counts
        return [_before(int(since), step) for since in case.since[(case.until > step) & ~engine.named]]


def _before(since: int, step: int) -> int:
    """The longer a suspect took to be named, the quieter it was, and the longer it may have gone unseen."""
    return max(since - _MARGIN - (step - since), 0)
