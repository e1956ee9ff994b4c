"""Chooses the rank whose buffers, such as BatchNorm's statistics, all ranks take. DDP takes rank 0's.

The coordinate-wise median only serves to compare the ranks with. Taken as the result, it could be a buffer
that no rank had: unit vectors that are not of unit length, or a permutation with repeats.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gradward._core import Flags, Floats, Indices, median_row, to_device, transport_dtype
from gradward._distributed.exchange import ONE_ROUND, Exchange

# A rank's gap is the farthest that any of a buffer's values is from the median. These are in typical gaps.
_FAR, _GROSS = 6.0, 100.0
# A small bias would add up in a running average, so the deviations are averaged too, where noise cancels.
_DECAY, _LARGEST_DEVIATION = 0.9, 1e6
_BIASED = 4.0  # The length of that average, in typical ones, that counts as far.
_GENTLE = 0.5  # Of the buffer's largest value, or of 1: how far rank 0 may move one that no other rank moves.
# With fewer values than this the typical gap is often tiny by chance, so a decaying maximum of it is used.
_FEW, _MEMORY = 8, 0.98

Transform = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class _Part:
    """The buffers of one type, end to end."""

    dtype: torch.dtype
    positions: list[int]
    values: torch.Tensor  # This rank's own.
    inbox: torch.Tensor  # Every rank's values, or this rank's share of their columns.
    rows: torch.Tensor  # What is chosen from.
    owners: torch.Tensor | None  # The buffer of each column. None if all rows are the same.


class Buffers:
    """Shares buffers so that no one rank can spoil them. All ranks choose alike.

    With `strict`, rank 0 has no precedence: the rank nearest to the median is taken.
    """

    def __init__(self, exchange: Exchange, strict: bool = False) -> None:
        self._exchange, self._strict = exchange, strict
        self._biases: dict[torch.dtype, torch.Tensor] = {}
        self._usual: dict[str, float] = {}  # The recent typical gap of each small buffer.
        self.followed: set[str] = set()  # Those that only rank 0 has changed, and that all took from it.

    def share(self, buffers: Mapping[str, torch.Tensor], voters: Indices) -> list[str]:
        """Give each module the buffers of the first of `voters` whose own are like the majority's.

        Returns the buffers in which the first voter was plainly wrong.
        """
        return self.share_with(buffers, voters)

    def share_with(
        self,
        buffers: Mapping[str, torch.Tensor],
        voters: Indices,
        gather: Transform | None = None,
        vote: Transform | None = None,
    ) -> list[str]:
        """`share`, where `gather` stacks every rank's values in place of the usual exchange.

        `vote` reduces the ranks' values to those of groups, which `voters` then refer to.
        """
        exchange = self._exchange
        names = [name for name, buffer in buffers.items() if buffer.numel()]
        # Through `data`, so that a backward pass that is still to come does not see a change.
        tensors = [buffers[name].data for name in names]
        tensors = [torch.view_as_real(each) if each.is_complex() else each for each in tensors]
        if not tensors:
            return []
        if gather is None and sum(map(torch.numel, tensors)) * exchange.size <= ONE_ROUND:
            gather = exchange.all_gather
        parts = [
            self._collect(tensors, dtype, gather, vote) for dtype in dict.fromkeys(t.dtype for t in tensors)
        ]
        measures = self._measure(parts, voters, len(tensors))
        measures = measures if gather else exchange.largest(measures)
        sources, wrong = self._choose(names, tensors, voters, measures.cpu().numpy())
        for part in parts:
            chosen = part.rows[0]
            if part.owners is not None:
                chosen = part.rows.gather(0, to_device(sources, exchange.device)[part.owners][None])[0]
            if gather is None:
                exchange.spread(chosen.clone(), part.inbox, part.values).wait()
                chosen = part.values
            targets = [tensors[position] for position in part.positions]
            for tensor, values in zip(targets, chosen.split([t.numel() for t in targets]), strict=True):
                tensor.copy_(values.view(tensor.shape))
        return [names[position] for position in np.flatnonzero(wrong)]

    def _collect(
        self,
        tensors: Sequence[torch.Tensor],
        dtype: torch.dtype,
        gather: Transform | None,
        vote: Transform | None,
    ) -> _Part:
        exchange, start = self._exchange, 0
        positions = [position for position, tensor in enumerate(tensors) if tensor.dtype == dtype]
        values = torch.cat(
            [tensors[at].flatten().to(exchange.device, transport_dtype(dtype)) for at in positions]
        )
        if gather is None:
            exchange.collect(values, inbox := exchange.inbox_for(values)).wait()
            start = sum(exchange.shares(len(values))[: exchange.rank])
        else:
            inbox = gather(values)
        rows = inbox if vote is None else vote(inbox)
        # The large buffers are mostly constants, such as masks, and sorting them is slow.
        if bool((rows == rows[0]).all()):
            return _Part(dtype, positions, values, inbox, rows, None)
        ends = np.clip(np.cumsum([tensors[at].numel() for at in positions]) - start, 0, rows.shape[1])
        owners = to_device(np.repeat(positions, np.diff(ends, prepend=0)), exchange.device)
        return _Part(dtype, positions, values, inbox, rows, owners)

    def _measure(self, parts: Sequence[_Part], voters: Indices, buffers: int) -> torch.Tensor:
        """For each row and buffer: its gap, its bias, its values that differ, and the median's largest."""
        count = len(parts[0].rows)
        measures = torch.zeros(4, count, buffers, dtype=torch.float64, device=self._exchange.device)
        for part in parts:
            if part.owners is None:
                continue
            rows, middle, owners = part.rows, median_row(part.rows, voters), part.owners.expand(count, -1)
            differs = (rows != middle) & ~(rows.isnan() & middle.isnan())
            deviations = (rows.double() - middle.double()).masked_fill_(~differs, 0)
            deviations.nan_to_num_(torch.inf, torch.inf, -torch.inf)
            bias = deviations.clamp(-_LARGEST_DEVIATION, _LARGEST_DEVIATION).float()
            if (before := self._biases.get(part.dtype)) is not None and before.shape == bias.shape:
                bias += _DECAY * before
            self._biases[part.dtype] = bias
            sizes = middle.double().abs().nan_to_num_(0, 0).expand(count, -1)
            measures[0].scatter_reduce_(1, owners, deviations.abs_(), "amax")
            measures[1].scatter_add_(1, owners, (bias - median_row(bias, voters)).double().square_())
            measures[2].scatter_add_(1, owners, differs.double())
            measures[3].scatter_reduce_(1, owners, sizes, "amax")
        return measures

    def _choose(
        self, names: Sequence[str], tensors: Sequence[torch.Tensor], voters: Indices, measures: Floats
    ) -> tuple[Indices, Flags]:
        """The row that each buffer comes from, and whether the first voter's was plainly wrong."""
        gaps, biases, changed, largest = measures
        typical, usual_bias = np.sort(measures[:2, voters], 1)[:, len(voters) // 2]
        varies = typical > 0
        for at in (at for at, tensor in enumerate(tensors) if tensor.numel() < _FEW):
            if varies[at] and np.isfinite(typical[at]):
                before = self._usual.get(names[at], _GENTLE * max(largest[0, at], 1) / _FAR)
                self._usual[names[at]] = max(typical[at], _MEMORY * before)
            typical[at] = self._usual.get(names[at], typical[at])
            usual_bias[at] = max(usual_bias[at], typical[at] ** 2 / (1 - _DECAY**2))
        ratios = _ratios(gaps, typical)
        if not self._strict and voters[0] == 0:
            # A copy of the model takes over its running statistics and counters, however far they are.
            kinds = [(name.rpartition(".")[2], each.shape) for name, each in zip(names, tensors, strict=True)]
            limits: dict[object, float] = {}
            for at, tensor in enumerate(tensors):
                if varies[at] or (tensor.numel() == 1 and not tensor.is_floating_point()):
                    limits[kinds[at]] = max(limits.get(kinds[at], 0), largest[0, at] + _FAR * typical[at])
            for at in np.flatnonzero(~varies & (gaps[0] > 0)).tolist():
                gap = gaps[0, at]
                copied = gap <= limits.get(kinds[at], 0) and kinds.count(kinds[at]) > 1
                if copied or _is_gentle(tensors[at], gap, changed[0, at], largest[0, at]):
                    ratios[0, at] = 0
                    self.followed.add(names[at])
        scores = np.maximum(ratios / _FAR, _ratios(biases * varies, usual_bias) ** 0.5 / _BIASED)
        # A queue and its pointer, or a mean and its variance, must come from the same rank.
        modules: dict[str, list[int]] = {}
        for at, name in enumerate(names):
            modules.setdefault(name.rpartition(".")[0], []).append(at)
        sources = np.empty(len(names), dtype=np.int64)
        for members in modules.values():
            each = scores[np.ix_(voters, np.array(members))]
            if (worst := each.max(1)).min() > 1:  # No rank is sound in all of them.
                sources[members] = voters[each.argmin(0)]
            else:
                sources[members] = voters[worst.argmin() if self._strict else np.argmax(worst <= 1)]
        return sources, ratios[voters[0]] > _GROSS


def _ratios(gaps: Floats, typical: Floats) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(gaps > 0, np.nan_to_num(gaps / typical, nan=np.inf, posinf=np.inf), 0)


def _is_gentle(buffer: torch.Tensor, gap: float, changed: float, largest: float) -> bool:
    """Whether the change looks like a step of an average or a counter. A flipped bit changes one value."""
    if buffer.is_floating_point():
        return bool(gap <= _GENTLE * max(largest, 1) and (changed > 1 or buffer.numel() == 1))
    return buffer.numel() == 1 and bool(gap <= max(_GENTLE * largest, 1))
