"""What the ranks conclude when one of them has broken the protocol."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from gradward._base.errors import WorkerNamedError
from gradward._base.events import Worker
from gradward._base.text import listed


@dataclass(frozen=True)
class Lie:
    """Each of `liars` has lied, and so has at least one rank of each of `pairs`."""

    matter: str
    liars: tuple[int, ...] = ()
    pairs: tuple[tuple[int, int], ...] = ()

    @classmethod
    def among(cls, matter: str, disputes: Iterable[tuple[int, int]], most_bad: int) -> Self:
        """Honest ranks never contradict each other, so only a liar has more than `most_bad` opponents."""
        pairs = {(min(pair), max(pair)) for pair in disputes}
        opponents = Counter(rank for pair in pairs for rank in pair)
        liars = {rank for rank, count in opponents.items() if count > most_bad}
        liars |= {first for first, second in pairs if first == second}
        return cls(
            matter, tuple(sorted(liars)), tuple(sorted(each for each in pairs if liars.isdisjoint(each)))
        )


class LieError(WorkerNamedError):
    """`workers` have lied. In each of `pairs` at least one has, and nobody else can tell which."""

    def __init__(self, lie: Lie, names: Sequence[Worker]) -> None:
        self.lie, self._names = lie, tuple(names)
        self.workers = tuple(names[rank] for rank in lie.liars)
        self.pairs = tuple((names[first], names[second]) for first, second in lie.pairs)
        said = []
        if self.workers:
            said.append(f"Rank {listed(list(map(str, self.workers)))} lied about {lie.matter}.")
        if self.pairs:
            pairs = listed([f"{first} and {second}" for first, second in self.pairs])
            said.append(f"Ranks {pairs} contradict each other about {lie.matter}: one of the two lied.")
        advice = "No update was made. Restart the job without their machines, and inspect them."
        super().__init__(" ".join([*said, advice]))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.lie, self._names)
