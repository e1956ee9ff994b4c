"""What verified ranks tell each other besides gradients: digests, buffers, repairs and metadata."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gradward._core import Indices
from gradward._distributed.exchange import Exchange, MetadataQueue
from gradward._distributed.handshake import Handshake
from gradward._distributed.modes.verified.session import Session
from gradward._distributed.replicas.buffers import Buffers
from gradward._distributed.replicas.digests import combined_digest, tensor_digest

_LARGE, _PIECE = 1 << 14, 1 << 20  # In values.


class VerifiedExchange(Exchange):
    """An exchange in which every honest rank receives the same, or all raise.

    That does not show that what a rank sends is true.
    """

    direct = True

    def __init__(self, plain: Exchange, handshake: Handshake) -> None:
        super().__init__(plain.group, plain.device)
        self.session = Session(self, handshake)

    def all_gather(self, part: torch.Tensor) -> torch.Tensor:
        return self.agreed("its message to all", part)

    def total(self, part: torch.Tensor) -> torch.Tensor:
        """Only for the amounts in a verdict's wording, since the parts are not checked."""
        return self.all_gather(part).nan_to_num(0, 0, 0).clamp(0, 1e300).sum(0).view(part.shape)

    def broadcast(self, source: int, like: torch.Tensor) -> torch.Tensor:
        """What a majority holds, whoever `source` is. Without a majority, each rank keeps its own."""
        values = like.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        held = self.all_gather_bytes(tensor_digest(values))
        ((best, votes),) = Counter(held).most_common(1)
        if 2 * votes <= self.size or votes == self.size:
            return values
        source, mine = held.index(best), values.view(-1).view(torch.uint8)
        copy = torch.zeros_like(mine)
        sending = mine.repeat(self.size if self.rank == source else 0)
        arriving = [len(mine) * (rank == source) for rank in range(self.size)]
        self.all_to_all(copy, sending, arriving, [len(sending) // self.size] * self.size).wait()
        values = copy.view(values.dtype).view(values.shape)
        wrong = self.session.broadcast(bytes([tensor_digest(values) != best]))
        self.session.refuse_disputes(
            "a repair", [(source, rank) for rank, flag in enumerate(wrong) if flag[0]]
        )
        return values

    def agreed(self, subject: str, part: torch.Tensor) -> torch.Tensor:
        """`all_gather`, with the `subject` that an error would name."""
        parts = self.session.gather_unchecked(part)
        self.session.add_to_transcript(subject, [tensor_digest(each) for each in parts])
        if (objections := self.session.compare_transcripts()) is not None:
            self.session.vote("having grounds to object", objections.objectors)
        return parts


class VerifiedBuffers(Buffers):
    """Sends all buffers to every rank, which chooses for itself: an owner's choice could not be checked."""

    _exchange: VerifiedExchange

    def __init__(self, exchange: VerifiedExchange) -> None:
        super().__init__(exchange, strict=True)

    def share(self, buffers: Mapping[str, torch.Tensor], voters: Indices) -> list[str]:
        # The large ones are mostly constants, such as masks, and then need not be sent.
        large = {name: tensor_digest(each) for name, each in buffers.items() if each.numel() >= _LARGE}
        if large and len(set(self._exchange.all_gather_bytes(combined_digest(large)))) == 1:
            buffers = {name: buffer for name, buffer in buffers.items() if name not in large}
        return self.share_with(buffers, voters, self._gather)

    def _gather(self, values: torch.Tensor) -> torch.Tensor:
        return torch.cat([self._exchange.agreed("its buffers", piece) for piece in values.split(_PIECE)], 1)


class CheckedMetadataQueue(MetadataQueue):
    """Drops all but notes of files, so that a liar cannot end the job or forge an event with a message."""

    def parse(self, batch: bytes) -> Iterator[Any]:
        for line in batch.rstrip().splitlines():
            try:
                message = json.loads(line)
            except (ValueError, RecursionError):
                continue
            match message:
                case [
                    "checkpoint" | "manifest" as kind,
                    int(step),
                    {"path": str(path), "sha256": str() | None as sha, "bytes": int() | None as size},
                ] if 0 <= step < 2**63:
                    yield kind, step, {"path": path, "sha256": sha, "bytes": size}
