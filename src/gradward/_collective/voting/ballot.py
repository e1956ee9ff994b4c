"""Finds each group's majority from the gaps between the ranks' rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gradward._aggregation.kernels.block import Flags, Floats, Indices

NOBODY = -1


@dataclass(frozen=True)
class Ballot:
    speakers: Indices  # For each group, a rank whose row stands, or NOBODY.
    backers: Flags  # The ranks that are in their group's majority.
    gaps: Floats  # Of each rank from the row that stands for its group. NaN if none does.

    @classmethod
    def take(cls, members: Sequence[Indices], gaps: Floats, voters: Flags, tolerance: float) -> Self:
        """A majority with equal values comes first, so that nothing within the tolerance can move a bit."""
        n = len(voters)
        ballot = cls(np.full(len(members), NOBODY), np.zeros(n, dtype=bool), np.full(n, np.nan))
        for index, group in enumerate(members):
            ranks = group[voters[group]]
            for limit in (0, tolerance) if len(ranks) else ():
                agree = gaps[np.ix_(ranks, ranks)] <= limit
                if 2 * agree.sum(1).max() > len(ranks):
                    best = agree.sum(1).argmax()
                    ballot.speakers[index], ballot.backers[ranks[agree[best]]] = ranks[best], True
                    ballot.gaps[group] = gaps[ranks[best], group]
                    break
        return ballot


def are_misdealt(members: Sequence[Indices], gaps: Floats, tolerance: float) -> bool:
    """Whether the ranks share batches in as many sets as they should, but in other sets than the groups."""
    agree = gaps <= tolerance
    broken = any(not agree[np.ix_(group, group)].all() for group in members)
    return broken and agree.sum(1).min() >= min(map(len, members))
