"""Decides from the ranks' replays who has sent what its batch does not give."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradward._core.arrays import Floats, Indices


def rounds(key: bytes, targets: Sequence[int], auditors: Sequence[int]) -> Iterator[dict[int, int]]:
    """For each round, every auditor's target. Only the key decides, and nobody audits itself."""

    def lot(rank: int) -> bytes:
        return hashlib.sha256(key + rank.to_bytes(2, "little")).digest()

    ring = sorted(auditors, key=lot)
    yield {one: after for one, after in zip(ring, [*ring[1:], ring[0]], strict=True) if after in targets}
    rest = sorted(set(targets) - set(ring), key=lot)
    for start in range(0, len(rest), len(ring)):
        yield dict(zip(ring, rest[start:], strict=False))


@dataclass(frozen=True)
class Hearing:
    """The jurors' replays of one suspect. `majority` is more than all the ranks that may be lying."""

    suspect: int
    jurors: Indices
    gaps: Floats  # Between each two ranks' versions.
    majority: int

    @property
    def gap(self) -> float:
        """The least tolerance at which a majority, counting the suspect, has what the suspect sent."""
        return float(np.sort(self.gaps[self.suspect, self.jurors])[self.majority - 2])

    def witnesses(self, limit: float) -> Indices:
        """A majority that agrees with its first member and not with the suspect, or else nobody."""
        against: Indices = self.jurors[self.gaps[self.suspect, self.jurors] > limit]
        for first in against:
            others = against[(self.gaps[first, against] <= limit) & (against != first)]
            if 1 + len(others) >= self.majority:
                return np.append(first, others)
        return against[:0]
