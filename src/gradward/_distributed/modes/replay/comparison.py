"""Has ranks replay each other's gradients, and measures how far those are from what was sent.

No one rank's finding names anybody: that takes a majority.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from gradward._core import (
    Floats,
    Indices,
    Layout,
    Replayer,
    ReplayRequest,
    Rows,
    WeightCheck,
    gradient_difference,
    most_changed_parameters,
    pairwise_differences,
    sizes_at,
)
from gradward._distributed.exchange import Exchange
from gradward._distributed.modes.plain import Bucket
from gradward._distributed.modes.replicated import bucket_view


def audit_rounds(key: bytes, targets: Sequence[int], auditors: Sequence[int]) -> Iterator[dict[int, int]]:
    """For each round, every auditor's target. Only the key decides, and nobody audits itself."""

    def place(rank: int) -> bytes:
        return hashlib.sha256(key + rank.to_bytes(2, "little")).digest()

    ring = sorted(auditors, key=place)
    yield {one: after for one, after in zip(ring, [*ring[1:], ring[0]], strict=True) if after in targets}
    rest = sorted(set(targets) - set(ring), key=place)
    for start in range(0, len(rest), len(ring)):
        yield dict(zip(ring, rest[start:], strict=False))


@dataclass(frozen=True)
class Recheck:
    """The other ranks' replays of one suspect. `majority` is more than all the ranks that may be lying."""

    suspect: int
    checkers: Indices
    gaps: Floats  # Between each two ranks' versions.
    majority: int

    @property
    def gap(self) -> float:
        """The least tolerance at which a majority, counting the suspect, has what the suspect sent."""
        return float(np.sort(self.gaps[self.suspect, self.checkers])[self.majority - 2])

    def majority_against(self, limit: float) -> Indices:
        """A majority that agrees with its first member and not with the suspect, or else nobody."""
        against: Indices = self.checkers[self.gaps[self.suspect, self.checkers] > limit]
        for first in against:
            others = against[(self.gaps[first, against] <= limit) & (against != first)]
            if 1 + len(others) >= self.majority:
                return np.append(first, others)
        return against[:0]


class Report(NamedTuple):
    """One rank's comparison of another's gradient with its replay."""

    gap: float
    counts: list[int]  # For each parameter, the values that rounding does not explain.


@dataclass(frozen=True)
class CrossReplay:
    """Runs one step's replays across the ranks. All call each method at once, and get the same answer.

    `request_for` describes a rank's step.
    """

    exchange: Exchange
    replayer: Replayer
    weights: WeightCheck
    tolerance: float
    request_for: Callable[[int], ReplayRequest]
    parameters: Mapping[str, torch.Tensor]
    buckets: Sequence[Bucket]
    layout: Layout

    def check(self, targets: Mapping[int, int], thorough: bool = False) -> dict[int, Report]:
        """Each auditor gets its target's gradient and replays it. Returns what each auditor has found.

        Within the tolerance it compares weight by weight. `thorough` adds what only rounding puts beyond it.
        """
        mine, sent = [0.0] * (1 + len(self.parameters)), self._fetch(targets)
        if (target := targets.get(self.exchange.rank)) is not None:
            request = self.request_for(target)
            replay = self.replayer.gradient(request)
            mine[0] = gap = math.inf if replay is None else gradient_difference(sent, replay)
            close = gap <= self.tolerance or (
                thorough and gap <= self.replayer.rounding_error(request) < math.inf
            )
            if close and replay is not None:
                mine[1:] = self.weights.count(request, sent, replay, gap)
        lines = self._gather(mine).tolist()
        return {rank: Report(lines[rank][0], list(map(int, lines[rank][1:]))) for rank in targets}

    def sizes(self, suspect: int, ranks: Sequence[int], places: Indices) -> tuple[Floats, Floats]:
        """`ranks` replay one suspect. Returns each one's `sizes_at` of what was sent, and of its replay."""
        mine, sent = np.full((2, 1 + len(places)), np.nan), self._fetch(dict.fromkeys(ranks, suspect))
        if self.exchange.rank in ranks and (replay := self.replayer.gradient(self.request_for(suspect))):
            mine[:] = sizes_at(sent, places), sizes_at(replay, places)
        first, second = np.split(self._gather(mine.ravel().tolist()), 2, axis=1)
        return first, second

    def recheck(self, suspect: int, checkers: Sequence[int]) -> Floats:
        """All checkers replay one suspect. Returns the gaps between all ranks' versions of its gradient."""
        return pairwise_differences(self._versions(suspect, checkers))

    def rounding_error(self, suspect: int, checkers: Sequence[int]) -> float:
        """The upper median of the checkers' figures, which lies between two honest ones."""
        mine = (
            self.replayer.rounding_error(self.request_for(suspect)) if self.exchange.rank in checkers else 0.0
        )
        return float(np.sort(self._gather([mine])[list(checkers), 0])[len(checkers) // 2])

    def most_changed(self, suspect: int, checker: int) -> tuple[str, ...]:
        rows = self._versions(suspect, [checker])
        sizes = {name: each.numel() for name, each in self.parameters.items()}
        return most_changed_parameters(rows, suspect, sizes, rows.average_of([checker]))

    def _fetch(self, targets: Mapping[int, int]) -> list[torch.Tensor]:
        """The gradient that this rank's target has sent, by parameter, from the owners of its columns."""
        exchange = self.exchange
        parts: dict[tuple[int, int], torch.Tensor] = {}
        auditing, wanted = exchange.rank in targets, [targets[rank] for rank in sorted(targets)]
        for bucket in self.buckets:
            arriving = exchange.shares(len(bucket.gradients) * auditing)
            leaving = [bucket.inbox.shape[1] * (rank in targets) for rank in range(exchange.size)]
            row = bucket.gradients.new_empty(sum(arriving))
            exchange.all_to_all(row, bucket.inbox[wanted].flatten(), arriving, leaving).wait()
            if auditing:
                runs = bucket.layout.runs
                parts |= dict(zip(runs, row.split([size for _, size in runs]), strict=True))
        sent, first = [], 0
        for weight in self.parameters.values() if auditing else ():
            sent.append(bucket_view(parts[first, weight.numel()], weight))
            first += weight.numel()
        return sent

    def _versions(self, suspect: int, checkers: Sequence[int]) -> Rows:
        replays = self._replays(suspect if self.exchange.rank in checkers else None)
        for inbox, bucket in zip(replays, self.buckets, strict=True):
            inbox[suspect] = bucket.inbox[suspect]
        return Rows.of(replays, self.layout, self.exchange.total)

    def _gather(self, mine: list[float]) -> Floats:
        values = torch.tensor(mine, dtype=torch.float64, device=self.exchange.device)
        return self.exchange.all_gather(values).cpu().numpy()

    def _replays(self, target: int | None) -> list[torch.Tensor]:
        """This rank's columns of every rank's replay. A rank with none sends NaN, which matches nothing."""
        gradient = None if target is None else self.replayer.gradient(self.request_for(target))
        parts, first = {}, 0
        for weight, part in zip(self.parameters.values(), gradient or (), strict=False):
            parts[first, weight.numel()] = _as_in_a_bucket(weight, part)
            first += weight.numel()
        rows = [
            torch.cat([parts[run] for run in bucket.layout.runs])
            if parts
            else torch.full_like(bucket.gradients, torch.nan)
            for bucket in self.buckets
        ]
        inboxes = [self.exchange.inbox_for(row) for row in rows]
        for work in [self.exchange.collect(row, inbox) for row, inbox in zip(rows, inboxes, strict=True)]:
            work.wait()
        return inboxes


def _as_in_a_bucket(weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    bucket_view(part := gradient.new_empty(weight.numel()), weight).copy_(gradient)
    return part
