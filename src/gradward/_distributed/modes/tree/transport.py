"""Carries a job's gradients up a tree and the update down, with no leader.

A group's gradient is never in one place: each member holds an equal share of its columns. Going up a level is
one `all_to_all_single` that deals the children's shares out over the parent's members, and going down is its
reverse. So a group sends about one gradient out and takes one in, each way, however large it is.
"""

from dataclasses import dataclass
from itertools import chain

import torch

from gradward._core import Floats, Layout, Rows
from gradward._distributed.exchange import Exchange, MetadataQueue, side_group
from gradward._distributed.modes.tree.tree_aggregator import GroupEvent
from gradward._distributed.topology.plans import Group


def span(group: Group, rank: int, width: int) -> range:
    """The columns of the group's gradient that a member holds."""
    index, size = group.members.index(rank), len(group.members)
    return range(width * index // size, width * (index + 1) // size)


@dataclass(frozen=True)
class Route:
    """One rank's traffic between a group and its children. Lists have an entry for each rank of the job."""

    layout: Layout
    sent: list[int]  # How many values go to it on the way up.
    parts: list[slice]  # The columns of this rank's share that come from it.
    order: list[int]  # The members, child by child.

    @property
    def received(self) -> list[int]:
        return [part.stop - part.start for part in self.parts]


def plan_route(group: Group, rank: int, n: int, width: int) -> Route:
    below = {member: span(child, member, width) for child in group.children for member in child.members}
    mine, sent, parts = span(group, rank, width), [0] * n, [slice(0, 0)] * n
    for member in group.members:
        sent[member] = len(_overlap(below[rank], span(group, member, width)))
        if common := _overlap(below[member], mine):
            parts[member] = slice(common.start - mine.start, common.stop - mine.start)
    return Route(Layout(((mine.start, len(mine)),), width), sent, parts, list(below))


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


class JobTransport:
    """The `Transport` of a job, in which every rank goes through the levels at the same time."""

    def __init__(self, exchange: Exchange, root: Group, token: str, width: int) -> None:
        self._exchange, self._events, rank = exchange, MetadataQueue(), exchange.rank
        path = [group for group in root.walk() if rank in group.members]
        self._routes = {group: plan_route(group, rank, exchange.size, width) for group in path}
        # Groups take different decisions, and so different numbers of sums. Those cannot share the job's.
        self._sums = {
            members: Exchange(side_group(exchange, token, members), torch.device("cpu"))
            for members in dict.fromkeys(group.members for group in path)
            if 1 < len(members) < exchange.size
        }
        self.row = torch.empty(0)  # This rank's gradient, then its share of each group's in turn.

    def gather(self, group: Group) -> Rows:
        route = self._routes[group]
        inbox = self._all_to_all(self.row, route.sent, route.received)
        if route.order != sorted(route.order):
            parts = inbox.split(route.received)
            inbox = torch.cat([parts[member] for member in route.order])
        block = inbox.view(len(group.children), route.layout.runs[0][1])
        if len(group.members) == 1:
            return Rows.of([block], route.layout)
        sums = self._sums.get(group.members, self._exchange)
        return Rows.of([block], route.layout, lambda part: sums.total(part.to(sums.device)))

    def keep(self, group: Group, row: torch.Tensor) -> None:
        self.row = row

    def update(self) -> torch.Tensor:
        for route in reversed(self._routes.values()):
            self.row = self._all_to_all(
                torch.cat([self.row[part] for part in route.parts]), route.received, route.sent
            )
        return self.row

    def share(self, scores: Floats, events: list[GroupEvent]) -> tuple[Floats, list[GroupEvent]]:
        exchange = self._exchange
        for event in events:
            self._events.post(event)
        mine = torch.tensor([*scores[exchange.rank].tolist(), self._events.pack()], dtype=torch.float64)
        table = exchange.all_gather(mine.to(exchange.device)).cpu().numpy()
        own = ((exchange.rank, event) for event in events)
        by_sender = chain(self._events.deliver(exchange, table[:, -1]), own)
        return table[:, :-1], [event for _, event in sorted(by_sender, key=lambda pair: pair[0])]

    def _all_to_all(self, out: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        inbox = out.new_empty(sum(received))
        self._exchange.all_to_all(inbox, out, received, sent).wait()
        return inbox
