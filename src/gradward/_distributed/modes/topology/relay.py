"""Carries a job's rows up a tree and the update down, with no leader.

A group's row is never in one place: each member holds an equal share of its columns. Going up a level is
one `all_to_all_single` that deals the children's shares out over the parent's members, and going down is
its reverse. So a group sends about one gradient out and takes one in, each way, however large it is.
"""

from dataclasses import dataclass
from itertools import chain

import torch

from gradward._core.aggregation.rows import Layout, Rows
from gradward._core.arrays import Floats
from gradward._distributed.exchange import Exchange, MetadataQueue
from gradward._distributed.modes.topology.plans import Group
from gradward._distributed.modes.topology.side_groups import side_group
from gradward._distributed.modes.topology.tree_aggregator import Letter


def span(group: Group, rank: int, width: int) -> range:
    """The columns of the group's row that a member holds."""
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
    def taken(self) -> list[int]:
        return [part.stop - part.start for part in self.parts]


def route(group: Group, rank: int, n: int, width: int) -> Route:
    below = {member: span(child, member, width) for child in group.children for member in child.members}
    mine, sent, parts = span(group, rank, width), [0] * n, [slice(0, 0)] * n
    for member in group.members:
        sent[member] = len(_overlap(below[rank], span(group, member, width)))
        if common := _overlap(below[member], mine):
            parts[member] = slice(common.start - mine.start, common.stop - mine.start)
    return Route(Layout(((mine.start, len(mine)),), width), sent, parts, list(below))


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


class Relay:
    def __init__(self, exchange: Exchange, root: Group, token: str, width: int) -> None:
        self._exchange, self._mail, rank = exchange, MetadataQueue(), exchange.rank
        path = [group for group in root.walk() if rank in group.members]
        self._routes = {group: route(group, rank, exchange.size, width) for group in path}
        # Groups take different decisions, and so different numbers of sums. Those cannot share the job's.
        self._sums = {
            members: Exchange(side_group(exchange, token, members), torch.device("cpu"))
            for members in dict.fromkeys(group.members for group in path)
            if 1 < len(members) < exchange.size
        }
        self.row = torch.empty(0)  # This rank's gradient, then its share of each group's row in turn.

    def gather(self, group: Group) -> Rows:
        way = self._routes[group]
        inbox = self._swap(self.row, way.sent, way.taken)
        if way.order != sorted(way.order):
            parts = inbox.split(way.taken)
            inbox = torch.cat([parts[member] for member in way.order])
        block = inbox.view(len(group.children), way.layout.runs[0][1])
        if len(group.members) == 1:
            return Rows.of([block], way.layout)
        sums = self._sums.get(group.members, self._exchange)
        return Rows.of([block], way.layout, lambda part: sums.total(part.to(sums.device)))

    def keep(self, group: Group, row: torch.Tensor) -> None:
        self.row = row

    def update(self) -> torch.Tensor:
        for way in reversed(self._routes.values()):
            self.row = self._swap(torch.cat([self.row[part] for part in way.parts]), way.taken, way.sent)
        return self.row

    def share(self, marks: Floats, letters: list[Letter]) -> tuple[Floats, list[Letter]]:
        exchange = self._exchange
        for letter in letters:
            self._mail.post(letter)
        mine = torch.tensor([*marks[exchange.rank].tolist(), self._mail.pack()], dtype=torch.float64)
        table = exchange.all_gather(mine.to(exchange.device)).cpu().numpy()
        own = ((exchange.rank, letter) for letter in letters)
        all_gather = chain(self._mail.deliver(exchange, table[:, -1]), own)
        return table[:, :-1], [letter for _, letter in sorted(all_gather, key=lambda pair: pair[0])]

    def _swap(self, out: torch.Tensor, sent: list[int], taken: list[int]) -> torch.Tensor:
        inbox = out.new_empty(sum(taken))
        self._exchange.all_to_all(inbox, out, taken, sent).wait()
        return inbox
