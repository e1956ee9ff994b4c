"""The exchange for all that is not a gradient: digests, buffers, scales and repairs."""

from collections import Counter
from collections.abc import Mapping

import torch

from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import Handshake
from gradward._distributed.modes.verified.session import Session
from gradward._distributed.replicas import digests

_LARGE, _PIECE = 1 << 14, 1 << 20  # In values.


class VerifiedExchange(Exchange):
    """What a rank says is still its own word. But every honest rank hears the same, or all raise."""

    def __init__(self, plain: Exchange, handshake: Handshake) -> None:
        super().__init__(plain.group, plain.device)
        self.session = Session(self, handshake)

    def all_gather(self, part: torch.Tensor) -> torch.Tensor:
        return self._agreed("its message to all", part)

    def total(self, part: torch.Tensor) -> torch.Tensor:
        """Only for the amounts in a verdict's wording, since the parts are not checked."""
        return self.all_gather(part).nan_to_num(0, 0, 0).clamp(0, 1e300).sum(0).view(part.shape)

    def broadcast(self, source: int, like: torch.Tensor) -> torch.Tensor:
        """What a majority holds, whoever `source` is. Without a majority, each rank keeps its own."""
        values = like.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        held = self.all_gather_bytes(digests.of_tensor(values))
        ((best, votes),) = Counter(held).most_common(1)
        if 2 * votes <= self.size or votes == self.size:
            return values
        source, mine = held.index(best), values.view(-1).view(torch.uint8)
        copy = torch.zeros_like(mine)
        sending = mine.repeat(self.size if self.rank == source else 0)
        arriving = [len(mine) * (rank == source) for rank in range(self.size)]
        self._all_to_all(copy, sending, arriving, [len(sending) // self.size] * self.size).wait()
        values = copy.view(values.dtype).view(values.shape)
        wrong = self.session.declare(bytes([digests.of_tensor(values) != best]))
        self.session.contest("a repair", [(source, rank) for rank, said in enumerate(wrong) if said[0]])
        return values

    def unsettled(self, buffers: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        """The buffers that have to be sent. The large ones are mostly constants, such as masks."""
        large = {name: digests.of_tensor(each) for name, each in buffers.items() if each.numel() >= _LARGE}
        if large and len(set(self.all_gather_bytes(digests.of_all(large)))) == 1:
            return {name: buffer for name, buffer in buffers.items() if name not in large}
        return buffers

    def all_gather_buffers(self, values: torch.Tensor) -> torch.Tensor:
        """No owner's choice can be checked, so every rank gets all values and makes the choice itself."""
        return torch.cat([self._agreed("its buffers", piece) for piece in values.split(_PIECE)], 1)

    def _agreed(self, matter: str, part: torch.Tensor) -> torch.Tensor:
        parts = self.session.direct(part)
        self.session.note(matter, [digests.of_tensor(each) for each in parts])
        if (hearing := self.session.settle()) is not None:
            self.session.vote("having grounds to object", hearing.objectors)
        return parts
