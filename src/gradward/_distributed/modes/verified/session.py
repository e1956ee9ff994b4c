"""Keeps what the ranks tell each other the same for all, and finds out who made it differ.

Between two calls of `settle`, the ranks' rounds must not depend on what they hear. A rank that has been lied
to would otherwise wait in another collective than the rest.
"""

import hashlib
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from gradward._core.arrays import Floats
from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import Handshake
from gradward._distributed.modes.commit_reveal import commitment
from gradward._distributed.modes.verified.agreement import Agreement
from gradward._distributed.modes.verified.lies import Lie, LieError
from gradward._distributed.modes.verified.notary import Notary

DIGEST = 32
_OBJECTION = b"\xff" * DIGEST  # Signed in place of a view.


@dataclass(frozen=True)
class Hearing:
    """What is left to decide when somebody has objected, and all have heard the same."""

    doubted: list[int]  # The owners whose work some rank wants done again. The same on all honest ranks.
    objectors: set[int]  # Those that this rank knows of.


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class Session:
    def __init__(self, exchange: Exchange, handshake: Handshake) -> None:
        self.exchange, self.rank, self.n = exchange, exchange.rank, exchange.size
        self.most_bad = (self.n - 1) // 2
        self.on_lie: Callable[[LieError], None] | None = None
        self.audits = 0  # The shards that were computed again.
        self._workers = handshake.workers
        self._view: list[tuple[str, list[bytes]]] = []  # For each round, a digest of what each rank sent.
        self._cheats: set[int] = set()  # They have not opened their commitments.
        self._secret = secrets.token_bytes(DIGEST)
        self._commitments: list[bytes] | None = None
        self._agreement = Agreement(self.rank, self.n, self._introduce(handshake), self.post)

    def direct(self, mine: torch.Tensor) -> torch.Tensor:
        """Every rank's `mine`, on their word. A message that is cut short ends in zeros."""
        parts, sizes = mine.new_zeros((self.n, mine.numel())), [mine.numel()] * self.n
        self.exchange.all_to_all(parts.view(-1), mine.flatten().repeat(self.n), sizes, sizes).wait()
        return parts

    def post(self, mine: bytes) -> list[bytes]:
        """As `direct`, in fewer calls of torch: a step has many such rounds."""
        size, device = len(mine), self.exchange.device
        out, into = (
            torch.frombuffer(each, dtype=torch.uint8).to(device)
            for each in (bytearray(mine) * self.n, bytearray(size * self.n))
        )
        self.exchange.all_to_all(into, out, [size] * self.n, [size] * self.n).wait()
        heard = into.cpu().numpy().data
        return [heard[at : at + size].tobytes() for at in range(0, len(heard), size)]

    def tell(self, matter: str, mine: bytes) -> list[bytes]:
        """One round, whose messages the next `settle` compares."""
        messages = self.post(mine)
        self.note(matter, list(map(digest, messages)))
        return messages

    def tell_numbers(self, matter: str, mine: Floats) -> Floats:
        messages = self.tell(matter, mine.astype("<f8", copy=False).tobytes())
        return np.frombuffer(bytearray().join(messages), "<f8").reshape(self.n, *mine.shape)

    def note(self, matter: str, digests: list[bytes]) -> None:
        self._view.append((matter, [each.ljust(DIGEST, b"\0") for each in digests]))

    def flip(self) -> bytes:
        """A random key that nobody knows, or can sway, until every honest rank has got this far."""
        commitments = self._commitments or self.tell(
            "the shared coin", self._commitment(self.rank, self._secret)
        )
        opened, self._secret = self._secret, secrets.token_bytes(DIGEST)
        messages = self.tell("the shared coin", opened + self._commitment(self.rank, self._secret))
        shares, self._commitments = [each[:DIGEST] for each in messages], [each[DIGEST:] for each in messages]
        self._cheats |= {r for r, share in enumerate(shares) if self._commitment(r, share) != commitments[r]}
        return digest(b"".join(shares))

    def settle(self, doubted: Collection[int] = ()) -> Hearing | None:
        """Raises, on all honest ranks, unless all have heard the same. None if nobody has an objection."""
        view, cheats, self._view, self._cheats = self._view, self._cheats, [], set()
        heard = b"".join(each for _, digests in view for each in digests)
        objectors = self._agreement.dissent(_OBJECTION if doubted or cheats else digest(heard))
        if not (objectors or doubted or cheats):
            return None
        reports = self.declare(heard + self._flags(doubted))
        # A later round may differ between honest ranks because an earlier one did, so only the first counts.
        for index, (matter, _) in enumerate(view):
            table = [split(report[index * self.n * DIGEST :], self.n) for report in reports]
            ranks = range(self.n)
            self.contest(matter, [(s, r) for s in ranks for r in ranks if table[r][s] != table[s][s]])
        if cheats:
            self.refuse(Lie("the shared coin", tuple(sorted(cheats))))
        wanted = [owner for owner in range(self.n) if any(each[len(heard) + owner] for each in reports)]
        return Hearing(wanted, objectors)

    def declare(self, mine: bytes) -> list[bytes]:
        """What each rank says, for certain the same on all honest ranks. It takes more rounds than `tell`."""
        said = self._agreement.broadcast(mine)
        if liars := tuple(rank for rank, each in enumerate(said) if each is None):
            self.refuse(Lie("its statement in a dispute", liars))
        return [each or b"" for each in said]

    def vote(self, matter: str, guilty: Collection[int]) -> None:
        """Raises if more ranks than can be lying find one guilty."""
        ballots = self.declare(self._flags(guilty))
        if liars := tuple(r for r in range(self.n) if sum(bool(b[r]) for b in ballots) > self.most_bad):
            self.refuse(Lie(matter, liars))

    def contest(self, matter: str, disputes: Sequence[tuple[int, int]]) -> None:
        if disputes:
            self.refuse(Lie.among(matter, disputes, self.most_bad))

    def refuse(self, lie: Lie) -> NoReturn:
        self._commitments = None  # The ranks may no longer hold the same.
        error = LieError(lie, self._workers)
        if self.on_lie is not None:
            self.on_lie(error)
        raise error

    def _introduce(self, handshake: Handshake) -> Notary:
        """Without keys there is no agreement yet. But a rank that raises here keeps all from any update."""
        key = Ed25519PrivateKey.generate()
        keys = self.post(key.public_key().public_bytes_raw())
        facts = zip(keys, handshake.seats, handshake.hardware, handshake.keys, strict=True)
        mine = [digest(repr((public, seat[:2], *rest)).encode()) for public, seat, *rest in facts]
        echoes = [split(echo, self.n) for echo in self.post(b"".join(mine))]
        # This rank knows that it is honest itself.
        disputes = [
            (rank if about == self.rank else about, rank)
            for rank, echo in enumerate(echoes)
            for about in range(self.n)
            if echo[about] != mine[about] and rank != about
        ]
        disputes += [(r, r) for r, echo in enumerate(echoes) if echo[r] != mine[r]]
        self.contest("who takes part", disputes)
        return Notary(self.rank, key, keys)

    def _flags(self, ranks: Iterable[int]) -> bytes:
        chosen = set(ranks)
        return bytes(rank in chosen for rank in range(self.n))

    _commitment = staticmethod(commitment)


def split(joined: bytes, count: int) -> list[bytes]:
    return [joined[at * DIGEST : (at + 1) * DIGEST] for at in range(count)]
