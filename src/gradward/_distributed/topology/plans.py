"""A topology as users type it, such as `tree(fanout=4)`, and the tree or graph of workers that it gives.

Workers are positions from 0, and nothing here does any I/O.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gradward._base.errors import ConfigError, unknown
from gradward._base.options import parse_call, whole_number
from gradward._base.text import listed

LEAST_MAJORITY = 3  # Fewer gradients cannot outvote one.
Members = tuple[int, ...]

OPTIONS = {"hierarchical": ("size",), "tree": ("fanout", "groups"), "gossip": ("neighbours", "deadline")}
_LONGEST_DEADLINE, _DEEPEST = 86_400, 10


@dataclass(frozen=True, eq=False)
class Group:
    """Workers whose gradients become one. A single worker is a group of level 0."""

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
        """A worker and its neighbours. It comes first, which is where `monna` looks for its own gradient."""
        return (worker, *self.neighbours[worker])


Plan = Group | Graph


def join_groups(children: Sequence[Group], host: str | None = None) -> Group:
    """A group of these. Shallow children are raised, since all ranks go through the levels together."""
    level, raised = max(child.level for child in children), []
    for child in children:
        while child.level < level:
            child = Group(child.members, (child,), child.level + 1, child.host)
        raised.append(child)
    members = tuple(sorted(member for child in children for member in child.members))
    return Group(members, tuple(raised), level + 1, host)


def single_workers(n: int) -> list[Group]:
    return [Group((worker,)) for worker in range(n)]


def by_host(hosts: Sequence[str]) -> list[Group]:
    """A group for each host, or the workers themselves where that would only add a level."""
    found: dict[str, list[Group]] = {}
    for worker, host in zip(single_workers(len(hosts)), hosts, strict=True):
        found.setdefault(host, []).append(worker)
    if len(found) in (1, len(hosts)):
        return single_workers(len(hosts))
    return [join_groups(workers, host) for host, workers in found.items()]


def stacked(groups: Sequence[Group], fanout: int) -> Group:
    """Add levels of `fanout` or a few more children, for as long as that leaves a majority on top."""
    while (count := len(groups) // fanout) >= LEAST_MAJORITY:
        cuts = [len(groups) * index // count for index in range(count + 1)]
        groups = [join_groups(groups[start:stop]) for start, stop in pairwise(cuts)]
    return join_groups(groups)


def circulant(n: int, degree: int) -> Graph:
    """A ring with chords of growing length, so that an update crosses it in far fewer than n steps."""
    if degree >= n - 1:
        return Graph(tuple(tuple(other for other in range(n) if other != worker) for worker in range(n)))
    half, strides = degree // 2, [1]
    for index in range(1, half):
        longest = (n - 1) // 2 - (half - 1 - index)
        strides.append(min(max(round(n ** (index / half)), strides[-1] + 1), longest))
    shifts = [*strides, *(-stride for stride in strides)]
    return Graph(tuple(tuple(sorted((worker + shift) % n for shift in shifts)) for worker in range(n)))


@dataclass(frozen=True)
class Topology:
    """A topology's name and options, checked."""

    name: str
    size: int | None = None
    fanout: int = LEAST_MAJORITY
    groups: Any = None
    neighbours: int = 4
    deadline: float = 30.0

    def __str__(self) -> str:
        values = ((key, getattr(self, key)) for key in OPTIONS[self.name])
        options = ", ".join(f"{key}={value!r}" for key, value in values if value != getattr(Topology, key))
        return f"{self.name}({options})" if options else self.name

    def simulated_hosts(self, n: int) -> list[str]:
        """For the demo and the arena. `hierarchical` gets about as many hosts as workers on each."""
        size = max(LEAST_MAJORITY, math.isqrt(n)) if self == Topology("hierarchical") else n
        return [f"node-{worker // size}" for worker in range(n)]

    def plan(self, hosts: Sequence[str]) -> Plan:
        """`hosts` has each worker's machine."""
        n = len(hosts)
        if self.name == "gossip":
            return circulant(n, self.neighbours)
        if self.groups is not None:
            root = _nested(self.groups, 0)
            if root.members != tuple(range(n)):
                raise ConfigError(f"groups must hold each rank from 0 to {n - 1} once, unlike {self.groups}.")
            return root
        if self.name == "tree":
            return stacked(by_host(hosts), self.fanout)
        if self.size is None:
            return join_groups(by_host(hosts))
        workers = single_workers(n)
        if 1 < self.size < n:
            workers = [join_groups(workers[start : start + self.size]) for start in range(0, n, self.size)]
        return join_groups(workers)


def parse_topology(text: object) -> Topology:
    if not isinstance(text, str):
        raise ConfigError(f"A topology is a name such as 'hierarchical' or 'tree(fanout=4)', not {text!r}.")
    name, options = parse_call(text)
    if name not in OPTIONS:
        raise unknown("topology", name, OPTIONS)
    for key, value in options.items():
        if key not in OPTIONS[name]:
            raise unknown(f"option of topology {name}:", key, OPTIONS[name])
        _check(key, value)
    if {"fanout", "groups"} <= options.keys():
        raise ConfigError("groups spells the whole tree out, so fanout would be ignored. Give one of them.")
    return Topology(name, **options)


def _check(key: str, value: Any) -> None:
    if key == "size":
        whole_number(key, value, least=1)
    elif key == "fanout":
        if whole_number(key, value, least=1) < LEAST_MAJORITY:
            raise ConfigError(f"A group of {value} has no majority. Use fanout=3 or more.")
    elif key == "neighbours":
        if whole_number(key, value, least=2) % 2:
            raise ConfigError(f"Neighbours come in pairs, one each way round a ring. Use {value + 1}.")
    elif key == "deadline":
        if type(value) not in (int, float) or not 0 < value <= _LONGEST_DEADLINE:
            raise ConfigError(
                f"deadline is in seconds, above 0 and up to {_LONGEST_DEADLINE}, not {value!r}."
            )
    else:
        _nested(value, 0)


def _nested(item: object, depth: int) -> Group:
    if type(item) is int and depth:
        return Group((item,))
    if not isinstance(item, list | tuple) or not item or depth >= _DEEPEST:
        raise ConfigError(
            f"groups is lists of ranks, nested up to {_DEEPEST} deep and none empty, such as "
            f"[[0, 1, 2], [3, 4, 5], [6, 7, 8]]. {item!r} does not fit."
        )
    return join_groups([_nested(each, depth + 1) for each in item])
