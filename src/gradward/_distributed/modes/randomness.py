"""Randomness that the ranks share: a common coin, and seeds with which they repeat each other's passes."""

import hashlib
import secrets
from collections.abc import Collection, Sequence

import torch

from gradward._core import ForwardSeeder, seed_of
from gradward._distributed.job import Job
from gradward._distributed.liveness.monitor import Liveness

_SHARE_BYTES = 32


def _commitment(rank: int, share: bytes) -> bytes:
    return hashlib.sha256(b"gradward coin 1" + rank.to_bytes(2, "little") + share).digest()


class CommitReveal:
    """A common coin: a random key at each toss, which no rank can foresee or bias.

    Each rank commits to its share one toss before it reveals it. This class does no I/O: the caller sets
    `commitments` to every rank's `commit()`, and then passes every rank's `reveal()` to `toss`.
    """

    def __init__(self, rank: int) -> None:
        self._rank, self._share = rank, secrets.token_bytes(_SHARE_BYTES)
        self.commitments: list[bytes] | None = None

    def commit(self) -> bytes:
        return _commitment(self._rank, self._share)

    def reveal(self) -> bytes:
        """This toss's share, and the commitment to the next."""
        revealed, self._share = self._share, secrets.token_bytes(_SHARE_BYTES)
        return revealed + self.commit()

    def toss(self, revealed: Sequence[bytes], ignored: Collection[int] = ()) -> tuple[bytes, set[int]]:
        """The key, and the ranks that have revealed another share than they committed to."""
        commitments, self.commitments = self.commitments or [], [each[_SHARE_BYTES:] for each in revealed]
        shares = {rank: each[:_SHARE_BYTES] for rank, each in enumerate(revealed) if rank not in ignored}
        cheats = {rank for rank, share in shares.items() if _commitment(rank, share) != commitments[rank]}
        return hashlib.sha256(b"".join(shares.values())).digest(), cheats


class StepSeeding:
    """Gives each forward pass random numbers that follow from the step and from `stream` alone."""

    def __init__(self, job: Job, liveness: Liveness, stream: int) -> None:
        exchange = job.need_exchange()
        with liveness.waiting():
            seeds = exchange.all_gather_bytes(torch.initial_seed().to_bytes(8, "big"))
        # The script's seed still decides the run, and where all ranks have the same no minority moves it.
        self._job_seed = sorted(seeds)[(len(seeds) - 1) // 2].hex()
        self._module, self._stream, self._seeder = job.model.module, stream, ForwardSeeder(exchange.device)
        self.step: int | None = None  # The latest that was seeded.

    def seed(self, stream: int, step: int) -> int:
        return seed_of(self._job_seed, stream, step)

    def enter(self, step: int) -> bool:
        """Before a forward pass. Returns whether it is the step's first in training."""
        if not ForwardSeeder.counts(self._module):
            return False
        if first := self.step != step:
            self.step = step
            self._seeder.start(self.seed(self._stream, step))
        self._seeder.enter()
        return first

    def leave(self) -> None:
        self._seeder.leave()
