"""Tensors as a stream of chunks, and back. Neither way holds a second copy of the model."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import lru_cache

import torch

from gradward._server.protocol.wire import CHUNK, malformed

_SHARED = 8


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU. Writing to them writes to the tensor."""
    # A tensor of one value counts as contiguous whatever its stride, and `view` would refuse that.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def chunks(tensors: Iterable[torch.Tensor]) -> Iterator[bytes]:
    """The values, one tensor after another. All chunks but the last are full."""
    return map(b"".join, _cut(tensors))


def sha256_of(tensors: Iterable[torch.Tensor], digest: "hashlib._Hash | None" = None) -> "hashlib._Hash":
    """A hash of the values. With `digest`, they are added to that one."""
    digest = digest or hashlib.sha256()
    for chunk in chunks(tensors):
        digest.update(chunk)
    return digest


def _cut(tensors: Iterable[torch.Tensor]) -> Iterator[list[memoryview]]:
    pieces: list[memoryview] = []
    room = CHUNK
    for tensor in tensors:
        rest = _bytes_of(tensor.detach().cpu().contiguous()) if tensor.numel() else memoryview(b"")
        while rest:
            pieces.append(rest[:room])
            rest, room = rest[room:], room - len(pieces[-1])
            if not room:
                yield pieces
                pieces, room = [], CHUNK
    if pieces:
        yield pieces


class SharedChunks:
    """The chunks of tensors that stay as they are while they are read, for many readers.

    Readers keep roughly in step, so the latest few chunks serve most of them, and the rest need no room.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        pieces = list(_cut(tensors))
        self._count, self._chunk = len(pieces), lru_cache(_SHARED)(lambda at: b"".join(pieces[at]))

    def __iter__(self) -> Iterator[bytes]:
        return map(self._chunk, range(self._count))


class TensorWriter:
    """Writes a stream of chunks into tensors that are already there."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._waiting = [tensor for tensor in tensors if tensor.numel()][::-1]
        self.left = sum(tensor.nbytes for tensor in self._waiting)
        self._room = memoryview(b"")
        self._stage: torch.Tensor | None = None

    def feed(self, chunk: bytes) -> None:
        if not 0 < len(chunk) <= self.left:
            raise malformed(f"a chunk of {len(chunk):,} bytes came where {self.left:,} were left")
        self.left -= len(chunk)
        rest = memoryview(chunk)
        while rest:
            if not self._room:
                target = self._waiting[-1]
                direct = target.is_cpu and target.is_contiguous()
                self._stage = None if direct else torch.empty(target.shape, dtype=target.dtype, device="cpu")
                self._room = _bytes_of(target if self._stage is None else self._stage)
            count = min(len(rest), len(self._room))
            self._room[:count] = rest[:count]
            self._room, rest = self._room[count:], rest[count:]
            if not self._room:
                target = self._waiting.pop()
                if self._stage is not None:
                    target.detach().copy_(self._stage)
