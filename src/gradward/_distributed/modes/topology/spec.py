"""A topology as users type it, such as `tree(fanout=4)`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradward._base.errors import ConfigError, unknown
from gradward._base.options import parse_call, whole_number
from gradward._distributed.modes.topology import plans
from gradward._distributed.modes.topology.plans import Group, Plan

OPTIONS = {"hierarchical": ("size",), "tree": ("fanout", "groups"), "gossip": ("neighbours", "deadline")}
_LONGEST_DEADLINE, _DEEPEST = 86_400, 10


@dataclass(frozen=True)
class Topology:
    name: str
    size: int | None = None
    fanout: int = plans.LEAST_MAJORITY
    groups: Any = None
    neighbours: int = 4
    deadline: float = 30.0

    def __str__(self) -> str:
        values = ((key, getattr(self, key)) for key in OPTIONS[self.name])
        options = ", ".join(f"{key}={value!r}" for key, value in values if value != getattr(Topology, key))
        return f"{self.name}({options})" if options else self.name

    def simulated_hosts(self, n: int) -> list[str]:
        """For the demo and the arena. `hierarchical` gets about as many hosts as workers on each."""
        size = max(plans.LEAST_MAJORITY, math.isqrt(n)) if self == Topology("hierarchical") else n
        return [f"node-{worker // size}" for worker in range(n)]

    def plan(self, hosts: Sequence[str]) -> Plan:
        """`hosts` has each worker's machine."""
        n = len(hosts)
        if self.name == "gossip":
            return plans.circulant(n, self.neighbours)
        if self.groups is not None:
            root = _nested(self.groups, 0)
            if root.members != tuple(range(n)):
                raise ConfigError(f"groups must hold each rank from 0 to {n - 1} once, unlike {self.groups}.")
            return root
        if self.name == "tree":
            return plans.stacked(plans.by_host(hosts), self.fanout)
        if self.size is None:
            return plans.join(plans.by_host(hosts))
        workers = plans.singles(n)
        if 1 < self.size < n:
            workers = [plans.join(workers[start : start + self.size]) for start in range(0, n, self.size)]
        return plans.join(workers)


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
        if whole_number(key, value, least=1) < plans.LEAST_MAJORITY:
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
    return plans.join([_nested(each, depth + 1) for each in item])
