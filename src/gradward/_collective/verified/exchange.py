"""The exchange for all that is not a gradient: digests, buffers, scales and repairs."""

from collections import Counter
from collections.abc import Iterable

import torch

from gradward._aggregation.buffers import carrier, middle_row
from gradward._aggregation.kernels.block import Indices
from gradward._collective import digests
from gradward._collective.exchange import Exchange
from gradward._collective.meeting import Meeting
from gradward._collective.verified.session import Session

_LARGE, _PIECE = 1 << 14, 1 << 20  # In values.


class VerifiedExchange(Exchange):
    """What a rank says is still its own word. But every honest rank hears the same, or all raise."""

    def __init__(self, plain: Exchange, meeting: Meeting) -> None:
        super().__init__(plain.group, plain.device)
        self.session = Session(self, meeting)

    def everyones(self, part: torch.Tensor) -> torch.Tensor:
        return self._agreed("its message to all", part)

    def total(self, part: torch.Tensor) -> torch.Tensor:
        """Only for the amounts in a verdict's wording, since the parts are not checked."""
        return self.everyones(part).nan_to_num(0, 0, 0).clamp(0, 1e300).sum(0).view(part.shape)

    def from_rank(self, source: int, like: torch.Tensor) -> torch.Tensor:
        """What a majority holds, whoever `source` is. Without a majority, each rank keeps its own."""
        values = like.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        held = self.everyones_bytes(digests.of_tensor(values))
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

    def combine(self, buffers: Iterable[torch.Tensor], voters: Indices) -> None:
        """As `buffers.combine`. No owner's median can be checked, so every rank takes every one itself."""
        tensors = [torch.view_as_real(b.data) if b.is_complex() else b.data for b in buffers if b.numel()]
        # The large ones are mostly constants, such as masks.
        if large := [tensor for tensor in tensors if tensor.numel() >= _LARGE]:
            mine = digests.of_all({str(at): digests.of_tensor(tensor) for at, tensor in enumerate(large)})
            if len(set(self.everyones_bytes(mine))) == 1:
                tensors = [tensor for tensor in tensors if tensor.numel() < _LARGE]
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            values = torch.cat([tensor.flatten().to(self.device, carrier(dtype)) for tensor in alike])
            for piece in values.split(_PIECE):
                piece.copy_(middle_row(self._agreed("its buffers", piece), voters))
            for tensor, part in zip(alike, values.split([each.numel() for each in alike]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def _agreed(self, matter: str, part: torch.Tensor) -> torch.Tensor:
        parts = self.session.direct(part)
        self.session.note(matter, [digests.of_tensor(each) for each in parts])
        if (hearing := self.session.settle()) is not None:
            self.session.vote("having grounds to object", hearing.objectors)
        return parts
