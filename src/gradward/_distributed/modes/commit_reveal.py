"""A random key that no rank can foresee or sway: each commits to its share one toss before it shows it."""

import hashlib
import secrets
from collections.abc import Collection, Sequence

SHARE = 32


def commitment(rank: int, share: bytes) -> bytes:
    return hashlib.sha256(b"gradward coin 1" + rank.to_bytes(2, "little") + share).digest()


class CommitReveal:
    """It has no I/O. Every rank must hear `pledge` from all, and then each `show`."""

    def __init__(self, rank: int) -> None:
        self._rank, self._share = rank, secrets.token_bytes(SHARE)
        self.pledges: list[bytes] | None = None

    def pledge(self) -> bytes:
        return commitment(self._rank, self._share)

    def show(self) -> bytes:
        """This toss's share, and the pledge of the next."""
        shown, self._share = self._share, secrets.token_bytes(SHARE)
        return shown + self.pledge()

    def toss(self, shown: Sequence[bytes], ignored: Collection[int] = ()) -> tuple[bytes, set[int]]:
        """The key, and the ranks that have shown another share than they pledged."""
        pledges, self.pledges = self.pledges or [], [each[SHARE:] for each in shown]
        shares = {rank: each[:SHARE] for rank, each in enumerate(shown) if rank not in ignored}
        cheats = {rank for rank, share in shares.items() if commitment(rank, share) != pledges[rank]}
        return hashlib.sha256(b"".join(shares.values())).digest(), cheats
