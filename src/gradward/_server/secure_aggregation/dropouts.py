"""How a masked job goes on after workers drop out, given that groups can change only after an update."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np
import torch

from gradward._core import median_row
from gradward._server.protocol.rate_limits import Clock
from gradward._server.secure_aggregation.grouping import Group, Groups

_FIRST_TRIES = 2  # A worker that has been restarted gets its second at once.
_COLUMNS = 1 << 18  # At a time, since sorting copies them.
_LONGEST_STAY = 256


class RetryBackoff:
    """Paces the retries after void or short steps, with which one worker could use up a job's steps.

    A set of workers that has failed waits for a pause, which doubles each time.
    """

    def __init__(self, pause: float, clock: Clock) -> None:
        self._pause, self._clock, self._allowed = pause, clock, _FIRST_TRIES
        self._until = 0.0
        self.refused = False  # The latest set of workers that was asked about.
        self._failures: Counter[Hashable] = Counter()
        self._restarted: set[str] = set()

    @property
    def seconds_left(self) -> float:
        return self._until - self._clock()

    def note_failure(self, workers: Hashable) -> None:
        self._failures[workers] += 1
        self._until = self._clock() + self._pause

    def note_restart(self, name: str) -> None:
        """The worker may have been repaired. That counts once in each pause, since new keys are free."""
        if self._failures and name not in self._restarted:
            self._restarted.add(name)
            self._failures.clear()

    def allows(self, workers: Hashable) -> bool:
        if self._failures[workers] >= self._allowed and self.seconds_left <= 0:
            self._pause, self._allowed = 2 * self._pause, 1
            self._failures.clear()
            self._restarted.clear()
        self.refused = self._failures[workers] >= self._allowed
        return not self.refused


class ShortSteps:
    """Makes a bounded update in a step that has too few groups to outvote f bad ones."""

    def __init__(self, f: int) -> None:
        self._f = f
        self._last: torch.Tensor | None = None

    def remember(self, update: torch.Tensor) -> None:
        """Keep the update of a step that had its quorum."""
        self._last = update.clone()

    def is_possible(self, groups: int) -> bool:
        return groups > self._f or self._last is not None

    def update(self, means: Sequence[torch.Tensor]) -> torch.Tensor:
        """The median of 2f + 1 rows or more: the `means`, and the last update in place of those missing.

        So each value lies between honest groups' and the last update's. That update is used once, and zeros
        take its place after that.
        """
        filler, self._last = torch.zeros_like(means[0]) if self._last is None else self._last, None
        rows = [*means, *[filler] * (2 * self._f + 1 - len(means))]
        blocks = zip(*(row.split(_COLUMNS) for row in rows), strict=True)
        return torch.cat([median_row(torch.stack(block), np.arange(len(rows))) for block in blocks])


class Commitments:
    """The groups that workers are bound to, so that the server assigns none that they would refuse."""

    def __init__(self, model: str) -> None:
        self._model = model
        self.bound: dict[str, Group] = {}  # Whom each worker has sent a gradient with, for the present model.
        self._preferred: dict[str, Group] = {}  # The same, for gradients that came again.
        self._stay, self._stay_until = 1, 0

    def note_model(self, model: str, step: int) -> None:
        if model != self._model:
            self._model, self.bound = model, {}
            if step >= self._stay_until:
                self._preferred = {}

    def note_repeats(self, groups: Mapping[str, Group], step: int) -> None:
        """Prefer `groups` for some steps, twice as many each time, since gradients may repeat for long."""
        self._preferred, self._stay_until = dict(groups), step + self._stay
        self._stay = min(2 * self._stay, _LONGEST_STAY)

    @property
    def repeating(self) -> bool:
        return bool(self._preferred)

    def members(self, preferred: bool) -> set[str]:
        """Everyone in a group that some worker holds to."""
        return {name for group in self._claims(preferred).values() for name in group}

    def whole_groups(self, available: Collection[str], preferred: bool) -> Groups:
        """Those whose members are all there, and hold to no other. The group that most hold to goes first."""
        claims, chosen, taken = self._claims(preferred), [], set[str]()
        for group, _ in Counter(claims.values()).most_common():
            if all(n in available and n not in taken and claims.get(n, group) == group for n in group):
                chosen.append(group)
                taken.update(group)
        return tuple(sorted(chosen))

    def _claims(self, preferred: bool) -> dict[str, Group]:
        return (self._preferred if preferred else {}) | self.bound
