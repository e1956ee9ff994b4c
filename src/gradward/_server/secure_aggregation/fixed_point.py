"""Encodes a gradient as 32-bit words whose sum over a group cannot overflow, and decodes that sum.

Each tensor has an exponent e, and holds values from -2**e to 2**e. Five words follow the tensors: two zeros,
which show whether the masks cancelled; a zero that shows whether all gave a loss; and the loss.
"""

import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from gradward._core import median_row
from gradward._server.protocol.schema import ModelSchema
from gradward._server.protocol.tensors import chunks

Words = NDArray[np.uint32]
Values = NDArray[np.floating[Any]]

WORD, _SIGNED = np.dtype("<u4"), np.dtype("<i4")
BLOCK = 1 << 15  # Words at a time, so that every pass after the first finds them in the cache.
TRAILER = 5
MOST_EXPONENT = 80  # Either way. Within it, float32 holds every factor below.
HEADROOM = 8  # In doublings, like the figures below.
_FAINT = 25  # Below the range. The one unit that stands for a gradient too small to encode is less.
_FIRST, _SEARCH, _DECAY = 8.0, 16.0, 0.25
_LEAST_WHOLE_RANGE = 2.0**20


@dataclass(frozen=True)
class Encoded:
    """A gradient as words, and whether any value was clipped to its range."""

    words: Words
    clipped: bool


@dataclass(frozen=True)
class Decoded:
    """What a group's sum shows besides its mean gradient."""

    peaks: list[float]  # The largest size in each part of the mean.
    loss: float | None


def quantum(exponent: int, members: int) -> float:
    """What one unit of a word is worth."""
    return 2.0 ** (exponent - _bits(members))


def encode(
    parts: Sequence[Values], exponents: Sequence[int], members: int, loss: float | None
) -> Encoded | None:
    """None if a value is not finite. One beyond its range becomes the end of that range."""
    words, clipped = np.empty(sum(map(len, parts)) + TRAILER, WORD), False
    signed = words.view(_SIGNED)
    for at, start, span in _blocks(list(map(len, parts))):
        values, limit = parts[at][start : start + span.stop - span.start], 2.0 ** exponents[at]
        low, high = float(values.min()), float(values.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            return None
        if max(-low, high) > limit:
            values, clipped = values.clip(-limit, limit), True
        scaled = values * (1 / quantum(exponents[at], members))
        signed[span] = np.rint(scaled, out=scaled)
    words[-TRAILER:] = 0
    if loss is not None and abs(loss) < 2.0 ** _bits(members):
        signed[-2:] = round(loss), round((loss - round(loss)) / quantum(0, members))
    else:  # Zeros would leave the others' losses in the open.
        words[-3:] = np.frombuffer(secrets.token_bytes(3 * WORD.itemsize), WORD)
    return Encoded(words, clipped)


def decode(rows: Sequence[Words], sizes: Sequence[int], exponents: Sequence[int]) -> Decoded | None:
    """Put the mean of a group's rows in the first one's place, as float32. None unless the masks cancel."""
    members, peaks = len(rows), [0.0] * len(sizes)
    *checks, no_loss, whole, fraction = _total(rows, slice(-TRAILER, None)).tolist()
    if any(checks):
        return None
    means = rows[0].view(np.float32)
    for at, _, span in _blocks(sizes):
        mean = means[span]
        mean[:] = _total(rows, span)
        mean *= quantum(exponents[at], members) / members
        peaks[at] = max(peaks[at], float(mean.max()), -float(mean.min()))
    return Decoded(peaks, None if no_loss else (whole + fraction * quantum(0, members)) / members)


def _bits(members: int) -> int:
    return 31 - members.bit_length()


def _total(rows: Sequence[Words], span: slice) -> NDArray[np.int32]:
    total = rows[0][span] + rows[1][span]
    for row in rows[2:]:
        total += row[span]
    return total.view(_SIGNED)


def _blocks(sizes: Sequence[int]) -> Iterator[tuple[int, int, slice]]:
    """The part, the place within it, and the place among the words."""
    offset = 0
    for at, size in enumerate(sizes):
        for start in range(0, size, BLOCK):
            yield at, start, slice(offset + start, offset + min(start + BLOCK, size))
        offset += size


@dataclass
class Ranges:
    """The fixed-point range of each tensor: the trained parameters first, and then the buffers.

    It follows the groups' sums, which the server learns anyway, so no worker says anything of its own scale.
    It follows their median, so a minority of the groups cannot move it beyond what honest ones show.
    """

    levels: list[float]
    settled: bool = False  # A gradient has been seen that was not too small for the range.

    @classmethod
    def first(cls, parts: int) -> Self:
        return cls([_FIRST] * parts)

    @property
    def exponents(self) -> list[int]:
        exponents: list[int] = np.ceil(self.levels).astype(int).tolist()
        return exponents

    def follow(self, peaks: Sequence[Sequence[float]], buffers: Sequence[float]) -> None:
        """`peaks` has a row for each group. `buffers` is the least range that each buffer needs."""
        typical, old = np.sort(peaks, axis=0)[(len(peaks) - 1) // 2], np.array(self.levels)
        trained = len(old) - len(buffers)
        top = float(typical[:trained].max())
        # A parameter that is rarely used may at any step be as large as the largest is now.
        needed = np.maximum(typical * 2.0**HEADROOM, [*[top] * trained, *buffers])
        with np.errstate(divide="ignore"):
            wanted = np.log2(needed)
        new = np.maximum(wanted, old - _DECAY) if self.settled else np.where(needed, wanted, old - _SEARCH)
        new[trained:] = np.where(needed, new, old)[trained:]  # Zeros that stay zero say nothing.
        if self.settled and not top:  # Most are padding an epoch, and their gradients will be back.
            new[:trained] = old[:trained]
        self.levels = new.clip(-MOST_EXPONENT, MOST_EXPONENT).tolist()
        self.settled |= top > 2.0 ** float(np.ceil(old[:trained].max()) - _FAINT)


def sizes_of(schema: ModelSchema) -> list[int]:
    buffers = schema.tensors("buffer")
    return [*schema.sizes.values(), *(each.numel() * (1 + each.is_complex()) for each in buffers)]


def flattened(tensor: torch.Tensor) -> Values:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to("cpu", wide).reshape(-1).numpy()


def widened(buffer: torch.Tensor) -> torch.Tensor:
    """A flat copy, of a type in which changes can be worked out."""
    values = torch.view_as_real(buffer.detach()) if buffer.is_complex() else buffer.detach()
    return values.to("cpu", torch.float64 if values.is_floating_point() else torch.int64, copy=True).flatten()


def buffer_change(buffer: torch.Tensor, before: torch.Tensor) -> Values:
    """A buffer is sent as its change since the server sent it out.

    Constants have none, even those that are not finite. A value that becomes finite counts from zero.
    """
    now = widened(buffer)
    same = (now == before) | (now.isnan() & before.isnan())
    return (now - before.nan_to_num(0, 0, 0)).double().masked_fill_(same, 0).numpy()


def least_ranges(buffers: Sequence[torch.Tensor]) -> list[float]:
    """Enough for each to change by its own size in one step."""
    ranges = []
    for values in map(widened, buffers):
        size = float(values.double().nan_to_num_(0, 0, 0).abs_().max()) if len(values) else 0.0
        ranges.append(size if values.is_floating_point() else _LEAST_WHOLE_RANGE)
    return ranges


def changed_buffers(buffers: Sequence[torch.Tensor], changes: torch.Tensor) -> torch.Tensor:
    """One row with the bytes of all buffers, after the lower median of the groups' `changes`."""
    middle, start, results = median_row(changes, torch.arange(len(changes)).numpy()), 0, []
    for buffer in buffers:
        values = widened(buffer)
        moved, start = middle[start : start + len(values)], start + len(values)
        moved = moved if values.is_floating_point() else moved.round().long()
        values = torch.where(moved == 0, values, values.nan_to_num(0, 0, 0) + moved)
        results.append(values.to(torch.view_as_real(buffer).dtype if buffer.is_complex() else buffer.dtype))
    raw = bytearray().join(chunks(results))
    return torch.frombuffer(raw, dtype=torch.uint8)[None] if raw else torch.empty((1, 0), dtype=torch.uint8)
