"""Moves summaries, rows and sums between ranks, with collectives that Gloo, NCCL and MPI all offer."""

import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradward._base.errors import WorkerLostError
from gradward._base.torch_compat import all_gather_into, backend_of, gloo_group, timeout_of
from gradward._core import Floats, Indices
from gradward._distributed.in_flight import InFlight

# Up to this many values in all, every rank sends its whole part to every other: one round, not two.
ONE_ROUND = 1 << 17
_USUAL_TIMEOUT = 600.0


class Exchange:
    """The collectives that gradward runs in one process group. Each gives the same bits on every rank."""

    # Whether even `all_gather` sends each message straight to its receiver, so that no other rank relays it.
    # NCCL keeps buffers for every pair of ranks that have done so, and the native path never does.
    direct = False

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.size = group.rank(), group.size()
        self.backend, self.in_flight = backend_of(group, device), InFlight(device)

    @property
    def timeout(self) -> float:
        """The group's, in seconds. A script may change it at any time."""
        timeout = timeout_of(self.backend)
        return _USUAL_TIMEOUT if timeout is None else timeout.total_seconds()

    def split(self, groups: Indices) -> "Exchange":
        """For this rank's row of `groups`. Every rank of the job calls it, with the same table."""
        terms = timedelta(seconds=self.timeout), dist.get_backend(self.group)
        group, _ = dist.new_subgroups_by_enumeration(groups.tolist(), *terms)
        other = Exchange(group, self.device)
        other.in_flight = self.in_flight
        return other

    def shares(self, length: int) -> list[int]:
        """How many of `length` values each rank owns, in order."""
        return [length // self.size + (rank < length % self.size) for rank in range(self.size)]

    def inbox_for(self, vector: torch.Tensor) -> torch.Tensor:
        return vector.new_empty((self.size, self.shares(len(vector))[self.rank]))

    def collect(self, vector: torch.Tensor, inbox: torch.Tensor) -> Any:
        """Start filling `inbox` with this rank's share of every rank's `vector`. Returns the work."""
        mine = [inbox.shape[1]] * self.size
        return self.all_to_all(inbox.view(-1), vector, mine, self.shares(len(vector)))

    def spread(self, share: torch.Tensor, inbox: torch.Tensor, vector: torch.Tensor) -> Any:
        """Start filling `vector` with every rank's `share`. The spent `inbox` holds the outgoing copies."""
        inbox.copy_(share)
        mine = [inbox.shape[1]] * self.size
        return self.all_to_all(vector, inbox.view(-1), self.shares(len(vector)), mine)

    def all_gather(self, part: torch.Tensor) -> torch.Tensor:
        """Every rank's `part`, stacked."""
        parts = part.new_empty((self.size, part.numel()))
        if self.direct:
            self.all_to_all(parts.view(-1), part.flatten().repeat(self.size), [], []).wait()
        else:
            self.in_flight.launch(lambda: all_gather_into(parts.view(-1), part.flatten(), self.group)).wait()
        return parts

    def all_gather_bytes(self, mine: bytes) -> list[bytes]:
        """All must be equally long, and not empty."""
        parts = self.all_gather(torch.frombuffer(bytearray(mine), dtype=torch.uint8).to(self.device))
        return [part.tobytes() for part in parts.cpu().numpy()]

    def broadcast(self, source: int, like: torch.Tensor) -> torch.Tensor:
        """A copy of what `like` is on rank `source`."""
        values = like.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        options = dist.BroadcastOptions()
        options.rootRank = source
        self.in_flight.launch(
            lambda: self.group.broadcast([values.view(-1).view(torch.uint8)], options)
        ).wait()
        return values

    def total(self, part: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's `part`, the same to the bit on all of them."""
        return self._reduce(part, _in_order)

    def largest(self, part: torch.Tensor) -> torch.Tensor:
        return self._reduce(part, lambda parts: parts.amax(0))

    def _reduce(self, part: torch.Tensor, merge: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        if part.numel() * self.size <= ONE_ROUND:
            return merge(self.all_gather(part)).view(part.shape)
        vector = part.flatten().clone()
        inbox = self.inbox_for(vector)
        self.collect(vector, inbox).wait()
        self.spread(merge(inbox), inbox, vector).wait()
        return vector.view(part.shape)

    def all_reduce(self, vector: torch.Tensor) -> Any:
        """Start stock DDP's own sum, in place. Nothing else gives its very bits."""
        return self.in_flight.launch(lambda: self.group.allreduce([vector]))

    def all_to_all(
        self, into: torch.Tensor, out: torch.Tensor, into_sizes: list[int], out_sizes: list[int]
    ) -> Any:
        """Start sending each rank its part of `out`. Empty sizes mean equal parts. Returns the work."""
        return self.in_flight.launch(
            lambda: dist.all_to_all_single(into, out, into_sizes, out_sizes, group=self.group, async_op=True)
        )


def _in_order(parts: torch.Tensor) -> torch.Tensor:
    # One addition at a time, since the order within `sum` depends on the processor.
    total = parts[0].clone()
    for part in parts[1:]:
        total += part
    return total


# The exchanges that each group has had. All of its ranks count alike, which keeps the keys apart.
_ROUNDS: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


class StoreExchange(Exchange):
    """Short messages through the job's store, for a guard that is off and so must run no collective."""

    def __init__(self, plain: Exchange) -> None:
        super().__init__(plain.group, plain.device)

    def all_gather_bytes(self, mine: bytes) -> list[bytes]:
        store: Any = self.group.get_group_store()
        if store is None:  # MPI has none.
            return super().all_gather_bytes(mine)
        _ROUNDS[self.group] = number = _ROUNDS.get(self.group, 0) + 1
        keys = [f"gradward/exchange/{number}/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], mine)
        store.wait(keys, timedelta(seconds=self.timeout))
        return list(store.multi_get(keys))


_MOST_METADATA = 1 << 16  # Bytes for one rank and step: more than the longest path takes. The rest waits.


class MetadataQueue:
    """Carries one rank's messages to all the others at the next step, without a collective of its own."""

    def __init__(self) -> None:
        self._waiting: list[bytes] = []
        self._batch = b""

    def post(self, message: object) -> None:
        self._waiting.append(json.dumps(message).encode() + b"\n")

    def pack(self) -> int:
        """The size of this step's batch of messages, which every rank must learn before `deliver`."""
        while self._waiting and len(self._batch) + len(self._waiting[0]) <= _MOST_METADATA:
            self._batch += self._waiting.pop(0)
        return len(self._batch)

    def deliver(self, exchange: Exchange, sizes: Floats) -> Iterator[tuple[int, Any]]:
        """Every rank's messages, each with its sender."""
        if size := min(int(sizes.max()), _MOST_METADATA):
            batches, self._batch = exchange.all_gather_bytes(self._batch.ljust(size)), b""
            for rank, batch in enumerate(batches):
                yield from ((rank, message) for message in self.parse(batch))

    def parse(self, batch: bytes) -> Iterator[Any]:
        return map(json.loads, batch.rstrip().splitlines())


def side_group(exchange: Exchange, token: str, members: Sequence[int]) -> dist.ProcessGroup:
    """A Gloo group of some ranks, beside the job's group. Only its members take part in making it.

    They call this together, and ranks that are in several groups make them in one agreed order.
    """
    store = dist.PrefixStore(f"gradward/{token}/{list(members)}", exchange.group.get_group_store())
    rank, timeout = members.index(exchange.rank), timedelta(seconds=exchange.timeout)
    # If the job runs on Gloo, keep to the network interfaces that it was given.
    like = exchange.backend if isinstance(exchange.backend, dist.ProcessGroupGloo) else None
    try:
        return gloo_group(store, rank, len(members), timeout, like)
    except RuntimeError as error:
        raise WorkerLostError(
            f"Ranks {list(members)} could not reach each other over Gloo, which this topology needs. Set "
            f"GLOO_SOCKET_IFNAME to an interface that joins their hosts. Gloo said: {error}"
        ) from error
