"""Finds each group's majority from the gaps between the ranks' rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices

NOBODY = -1


@dataclass(frozen=True)
class Ballot:
    speakers: Indices  # For each group, a rank whose row stands, or NOBODY.
    backers: Flags  # The ranks that are in their group's majority.
    gaps: Floats  # Of each rank from the row that stands for its group. NaN if none does.

    @classmethod
    def take(cls, members: Sequence[Indices], gaps: Floats, finite: Flags, tolerance: float) -> Self:
        """A majority with equal values comes first, so that nothing within the tolerance can move a bit.

        Named ranks vote too: a verdict may be wrong, and must not leave a bad member in the majority.
        """
        n = len(finite)
        ballot = cls(np.full(len(members), NOBODY), np.zeros(n, dtype=bool), np.full(n, np.nan))
        for index, group in enumerate(members):
            for limit in 0, tolerance:
                agree = gaps[np.ix_(group, group)] <= limit
                # Half will do if the other half is not finite.
                votes = agree.sum(1) + 0.5 * (agree == finite[group]).all(1)
                if 2 * votes.max() > len(group):
                    best = votes.argmax()
                    ballot.speakers[index], ballot.backers[group[agree[best]]] = group[best], True
                    ballot.gaps[group] = gaps[group[best], group]
                    break
        return ballot

    def is_exact(self, group: Indices) -> bool:
        """Whether the group's majority, if it has one, holds the very same values."""
        return not self.gaps[group[self.backers[group]]].any()


def are_misdealt(members: Sequence[Indices], gaps: Floats, tolerance: float) -> bool:
    """Whether the ranks share batches in as many sets as they should, but in other sets than the groups."""
    agree = gaps <= tolerance
    broken = any(not agree[np.ix_(group, group)].all() for group in members)
    return broken and agree.sum(1).min() >= min(map(len, members))
