"""Who meets whom. Workers are positions from 0, and nothing here does any I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from gradward._base.text import listed

LEAST_MAJORITY = 3  # Fewer rows cannot outvote one.
Members = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Group:
    """Workers whose rows become one. A worker alone is a group of level 0; children are one level down."""

    members: Members  # Ascending.
    children: tuple["Group", ...] = ()
    level: int = 0
    host: str | None = None

    def walk(self) -> Iterator["Group"]:
        """This group and all groups below it, children first. Single workers of level 0 are left out."""
        for child in self.children:
            yield from child.walk()
        if self.children:
            yield self

    def label(self, workers: Sequence[object]) -> str:
        if self.host is not None:
            return f"host {self.host}"
        first, last = self.members[0], self.members[-1]
        if len(self.members) > 2 and last - first + 1 == len(self.members):
            return f"ranks {workers[first]} to {workers[last]}"
        return f"ranks {listed([workers[member] for member in self.members])}"


@dataclass(frozen=True)
class Graph:
    """Each worker's neighbours. Every edge goes both ways."""

    neighbours: tuple[Members, ...]

    def around(self, worker: int) -> Members:
        """The senders of a worker's rows. Its own comes first, which is where `monna` looks for it."""
        return (worker, *self.neighbours[worker])


Plan = Group | Graph


def join(children: Sequence[Group], host: str | None = None) -> Group:
    """Shallow children are raised, since all ranks go through the levels together."""
    level, raised = max(child.level for child in children), []
    for child in children:
        while child.level < level:
            child = Group(child.members, (child,), child.level + 1, child.host)
        raised.append(child)
    members = tuple(sorted(member for child in children for member in child.members))
    return Group(members, tuple(raised), level + 1, host)


def singles(n: int) -> list[Group]:
    return [Group((worker,)) for worker in range(n)]


def by_host(hosts: Sequence[str]) -> list[Group]:
    """A group for each host, or the workers themselves where that would only add a level."""
    found: dict[str, list[Group]] = {}
    for worker, host in zip(singles(len(hosts)), hosts, strict=True):
        found.setdefault(host, []).append(worker)
    if len(found) in (1, len(hosts)):
        return singles(len(hosts))
    return [join(workers, host) for host, workers in found.items()]


def stacked(groups: Sequence[Group], fanout: int) -> Group:
    """Add levels of `fanout` or a few more children, for as long as that leaves a majority on top."""
    while (count := len(groups) // fanout) >= LEAST_MAJORITY:
        cuts = [len(groups) * index // count for index in range(count + 1)]
        groups = [join(groups[start:stop]) for start, stop in pairwise(cuts)]
    return join(groups)


def circulant(n: int, degree: int) -> Graph:
    """A ring with chords of growing length, so that news crosses it in far fewer than n steps."""
    if degree >= n - 1:
        return Graph(tuple(tuple(other for other in range(n) if other != worker) for worker in range(n)))
    half, strides = degree // 2, [1]
    for index in range(1, half):
        longest = (n - 1) // 2 - (half - 1 - index)
        strides.append(min(max(round(n ** (index / half)), strides[-1] + 1), longest))
    shifts = [*strides, *(-stride for stride in strides)]
    return Graph(tuple(tuple(sorted((worker + shift) % n for shift in shifts)) for worker in range(n)))
