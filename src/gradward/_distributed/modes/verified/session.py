"""Detects a rank that sends different messages to different ranks, and names it.

Between two calls of `compare_transcripts`, the ranks' rounds must not depend on what they receive. A rank
that has been lied to would otherwise wait in another collective than the rest.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn, Self

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from gradward._base.errors import WorkerNamedError
from gradward._base.events import Worker
from gradward._base.text import listed
from gradward._core import Floats
from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import Handshake
from gradward._distributed.modes.randomness import CommitReveal
from gradward._distributed.modes.verified.agreement import Agreement, MessageSigner

DIGEST = 32
_OBJECTION = b"\xff" * DIGEST  # Signed in place of a transcript's digest.


@dataclass(frozen=True)
class Lie:
    """A breach of the protocol. Each of `liars` has lied, and so has at least one rank of each of `pairs`."""

    subject: str
    liars: tuple[int, ...] = ()
    pairs: tuple[tuple[int, int], ...] = ()

    @classmethod
    def among(cls, subject: str, disputes: Iterable[tuple[int, int]], most_bad: int) -> Self:
        """Honest ranks never contradict each other, so only a liar has more than `most_bad` opponents."""
        pairs = {(min(pair), max(pair)) for pair in disputes}
        opponents = Counter(rank for pair in pairs for rank in pair)
        liars = {rank for rank, count in opponents.items() if count > most_bad}
        liars |= {first for first, second in pairs if first == second}
        return cls(
            subject, tuple(sorted(liars)), tuple(sorted(each for each in pairs if liars.isdisjoint(each)))
        )


class LieError(WorkerNamedError):
    """Raised on every honest rank when a rank has broken the protocol.

    `workers` have lied. In each of `pairs` at least one has, and nobody else can tell which.
    """

    def __init__(self, lie: Lie, names: Sequence[Worker]) -> None:
        self.lie, self._names = lie, tuple(names)
        self.workers = tuple(names[rank] for rank in lie.liars)
        self.pairs = tuple((names[first], names[second]) for first, second in lie.pairs)
        sentences = []
        if self.workers:
            sentences.append(f"Rank {listed(list(map(str, self.workers)))} lied about {lie.subject}.")
        if self.pairs:
            pairs = listed([f"{first} and {second}" for first, second in self.pairs])
            sentences.append(f"Ranks {pairs} contradict each other about {lie.subject}: one of the two lied.")
        advice = "No update was made. Restart the job without their machines, and inspect them."
        super().__init__(" ".join([*sentences, advice]))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.lie, self._names)


@dataclass(frozen=True)
class Objections:
    """What is left to decide when some rank has objected, though all have received the same messages."""

    doubted: list[int]  # The owners whose work some rank wants done again. The same on all honest ranks.
    objectors: set[int]  # Those that this rank knows of.


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class Session:
    """One rank's end of the verification protocol: rounds, their transcript, the common coin and votes."""

    def __init__(self, exchange: Exchange, handshake: Handshake) -> None:
        self.exchange, self.rank, self.n = exchange, exchange.rank, exchange.size
        self.most_bad = (self.n - 1) // 2
        self.on_lie: Callable[[LieError], None] | None = None
        self.audits = 0  # The shards that were computed again.
        self._workers = handshake.workers
        # For each round, its subject and a digest of what each rank sent.
        self._transcript: list[tuple[str, list[bytes]]] = []
        self._cheats: set[int] = set()  # They have not opened their commitments.
        self.coin = CommitReveal(self.rank)
        self._agreement = Agreement(
            self.rank, self.n, self._exchange_keys(handshake), self.gather_bytes_unchecked
        )

    def gather_unchecked(self, mine: torch.Tensor) -> torch.Tensor:
        """Every rank's `mine`, unchecked. A message that is cut short ends in zeros."""
        parts, sizes = mine.new_zeros((self.n, mine.numel())), [mine.numel()] * self.n
        self.exchange.all_to_all(parts.view(-1), mine.flatten().repeat(self.n), sizes, sizes).wait()
        return parts

    def gather_bytes_unchecked(self, mine: bytes) -> list[bytes]:
        """As `gather_unchecked`, in fewer calls of torch: a step has many such rounds."""
        size, device = len(mine), self.exchange.device
        out, into = (
            torch.frombuffer(each, dtype=torch.uint8).to(device)
            for each in (bytearray(mine) * self.n, bytearray(size * self.n))
        )
        self.exchange.all_to_all(into, out, [size] * self.n, [size] * self.n).wait()
        received = into.cpu().numpy().data
        return [received[at : at + size].tobytes() for at in range(0, len(received), size)]

    def gather(self, subject: str, mine: bytes) -> list[bytes]:
        """One round, whose messages the next `compare_transcripts` checks."""
        messages = self.gather_bytes_unchecked(mine)
        self.add_to_transcript(subject, list(map(digest, messages)))
        return messages

    def gather_numbers(self, subject: str, mine: Floats) -> Floats:
        messages = self.gather(subject, mine.astype("<f8", copy=False).tobytes())
        return np.frombuffer(bytearray().join(messages), "<f8").reshape(self.n, *mine.shape)

    def add_to_transcript(self, subject: str, digests: list[bytes]) -> None:
        self._transcript.append((subject, [each.ljust(DIGEST, b"\0") for each in digests]))

    def toss_coin(self) -> bytes:
        """Toss the common coin: a key that nobody knows, or can bias, until every honest rank is this far."""
        if self.coin.commitments is None:
            self.coin.commitments = self.gather("the shared coin", self.coin.commit())
        key, cheats = self.coin.toss(self.gather("the shared coin", self.coin.reveal()))
        self._cheats |= cheats
        return key

    def compare_transcripts(self, doubted: Collection[int] = ()) -> Objections | None:
        """Raises, on all honest ranks, unless all have received the same. None if nobody objects."""
        transcript, cheats, self._transcript, self._cheats = self._transcript, self._cheats, [], set()
        digests_joined = b"".join(each for _, digests in transcript for each in digests)
        objectors = self._agreement.find_dissenters(
            _OBJECTION if doubted or cheats else digest(digests_joined)
        )
        if not (objectors or doubted or cheats):
            return None
        reports = self.broadcast(digests_joined + self._flags(doubted))
        # A later round may differ between honest ranks because an earlier one did, so only the first counts.
        for index, (subject, _) in enumerate(transcript):
            self.compare_digests(subject, [report[index * self.n * DIGEST :] for report in reports])
        if cheats:
            self.refuse(Lie("the shared coin", tuple(sorted(cheats))))
        wanted = [
            owner for owner in range(self.n) if any(each[len(digests_joined) + owner] for each in reports)
        ]
        return Objections(wanted, objectors)

    def broadcast(self, mine: bytes) -> list[bytes]:
        """Each rank's `mine`, certainly the same on all honest ranks. It takes more rounds than `gather`."""
        values = self._agreement.broadcast(mine)
        if liars := tuple(rank for rank, each in enumerate(values) if each is None):
            self.refuse(Lie("its statement in a dispute", liars))
        return [each or b"" for each in values]

    def vote(self, subject: str, accused: Collection[int]) -> None:
        """Raises if more ranks than can be lying accuse the same rank."""
        ballots = self.broadcast(self._flags(accused))
        if liars := tuple(r for r in range(self.n) if sum(bool(b[r]) for b in ballots) > self.most_bad):
            self.refuse(Lie(subject, liars))

    def compare_digests(self, subject: str, reports: Sequence[bytes]) -> None:
        """Each report starts with a digest for each sender. Raises if one differs from the sender's own."""
        table, ranks = [_split_digests(report, self.n) for report in reports], range(self.n)
        self.refuse_disputes(subject, [(s, r) for s in ranks for r in ranks if table[r][s] != table[s][s]])

    def refuse_disputes(self, subject: str, disputes: Sequence[tuple[int, int]]) -> None:
        if disputes:
            self.refuse(Lie.among(subject, disputes, self.most_bad))

    def refuse(self, lie: Lie) -> NoReturn:
        self.coin.commitments = None  # The ranks may no longer hold the same.
        error = LieError(lie, self._workers)
        if self.on_lie is not None:
            self.on_lie(error)
        raise error

    def _exchange_keys(self, handshake: Handshake) -> MessageSigner:
        """Exchange public keys. There is no agreement yet, but a rank that raises here blocks all updates."""
        key = Ed25519PrivateKey.generate()
        keys = self.gather_bytes_unchecked(key.public_key().public_bytes_raw())
        facts = zip(keys, handshake.placements, handshake.hardware, handshake.keys, strict=True)
        mine = [digest(repr((public, placement[:2], *rest)).encode()) for public, placement, *rest in facts]
        echoes = [_split_digests(echo, self.n) for echo in self.gather_bytes_unchecked(b"".join(mine))]
        # This rank knows that it is honest itself.
        disputes = [
            (rank if about == self.rank else about, rank)
            for rank, echo in enumerate(echoes)
            for about in range(self.n)
            if echo[about] != mine[about] and rank != about
        ]
        disputes += [(r, r) for r, echo in enumerate(echoes) if echo[r] != mine[r]]
        self.refuse_disputes("who takes part", disputes)
        return MessageSigner(self.rank, key, keys)

    def _flags(self, ranks: Iterable[int]) -> bytes:
        chosen = set(ranks)
        return bytes(rank in chosen for rank in range(self.n))


def _split_digests(joined: bytes, count: int) -> list[bytes]:
    return [joined[at * DIGEST : (at + 1) * DIGEST] for at in range(count)]
