"""Finds out whether some workers train parts of the model that most do not.

The evidence is what gradient values alone cannot fake: which parameters autograd reached, and which rows
of an embedding were looked up. A parameter that is all zero on most ranks counts too.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from gradward._base.torch_compat import is_under_functorch
from gradward._core import Flags, Floats, Indices, RareUsage, Rows, is_private, to_device, used_parameters
from gradward._distributed.exchange import Exchange

_CELLS, _LEAST_CELLS = 1 << 16, 1 << 10  # Lookups are counted modulo these: for all tables, and for one.
_DECAY, _MOST_CALLS = 0.98, 256
_RARE = 0.02  # A row is rare if the median worker looks it up less than this share as often.
# A worker stands out if this much of its lookups are rare, plus this many times the median worker's share.
_LEAST_SHARE, _TIMES_TYPICAL = 0.002, 4


class _LookupHook:
    """An embedding's forward hook. It only keeps the input, and counts later."""

    def __init__(self, parameter: int, first: int, cells: int) -> None:
        self.parameter, self.first, self.cells = parameter, first, cells
        self.recent: deque[Any] = deque(maxlen=_MOST_CALLS)
        self.compiled: Any = None  # A container that grows would be compiled anew at every size.

    def __call__(self, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        if not arguments or not torch.is_grad_enabled() or torch.compiler.is_exporting():
            return
        if torch.compiler.is_compiling():
            self.compiled = arguments[0]
        else:
            self.recent.append(arguments[0])

    def collect(self) -> None:
        if self.compiled is not None:
            self.recent.append(self.compiled)
            self.compiled = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A hook that hands its arguments back, and needs no gradward.
        return functools.partial, (dict.get, {})


class Usage:
    """Tracks which parameters and embedding rows this rank trains, and compares that with the other ranks."""

    def __init__(self, module: nn.Module, parameters: Mapping[str, torch.Tensor], exchange: Exchange) -> None:
        self._exchange = exchange
        self._sizes = {name: parameter.numel() for name, parameter in parameters.items()}
        self.reached: set[int] = set()  # Positions among the parameters.
        positions = {id(parameter): position for position, parameter in enumerate(parameters.values())}
        tables = [
            table
            for table in (() if is_private(module) else module.modules())  # Lookups have no noise.
            if isinstance(table, nn.Embedding | nn.EmbeddingBag)
            and table.weight.requires_grad
            and id(table.weight) in positions
        ]
        self._hooks: list[_LookupHook] = []
        self._handles = []
        first = 0
        for table in tables:
            cells = min(table.num_embeddings, max(_LEAST_CELLS, _CELLS // len(tables)))
            self._hooks.append(_LookupHook(positions[id(table.weight)], first, cells))
            self._handles.append(table.register_forward_pre_hook(self._hooks[-1]))
            first += cells
        self._lookups = torch.zeros(first, dtype=torch.float32, device=exchange.device)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """For forward passes on other workers' data. This step's own lookups have been counted."""
        try:
            yield
        finally:
            for hook in self._hooks:
                hook.recent.clear()
                hook.compiled = None

    def note_gradient(self, position: int) -> None:
        if not self.reached or position in self.reached:  # Once or more in every backward pass.
            for hook in self._hooks:
                hook.collect()
        self.reached.add(position)

    def count_lookups(self) -> None:
        if self._hooks:
            self._lookups.mul_(_DECAY)
        for hook in self._hooks:
            hook.collect()
            if inputs := [ids.flatten().to(self._lookups.device) for ids in hook.recent if _are_ids(ids)]:
                cells = torch.cat(inputs) % hook.cells + hook.first
                self._lookups.index_add_(0, cells, self._lookups.new_ones(()).expand(len(cells)))
            hook.recent.clear()

    def survey(self, rows: Rows, workers: Indices) -> RareUsage:
        """`rows` are those of `workers`. Every rank takes part, and gets the same answer."""
        mine = bytes(position in self.reached for position in range(len(self._sizes)))
        reached = np.array([list(bits) for bits in self._exchange.all_gather_bytes(mine)], bool)[workers].T
        # One line for each parameter, and a column for each worker.
        odd = _minority(reached) | _minority(~reached) | _minority(self._touched(rows, workers))
        rare = np.asarray(odd.any(1))
        if self._hooks:
            for hook, shares in zip(self._hooks, self._rare_shares(workers), strict=True):
                typical = np.sort(shares)[(len(shares) - 1) // 2]
                odd[hook.parameter] |= shares > _LEAST_SHARE + _TIMES_TYPICAL * typical
                rare[hook.parameter] |= shares.max() > _LEAST_SHARE
        return RareUsage(workers[odd.any(0)], rare)

    def _touched(self, rows: Rows, workers: Indices) -> Flags:
        return used_parameters(rows, self._sizes)

    def _counts(self, workers: Indices) -> tuple[torch.Tensor, int]:
        """The workers' lookups in the cells that this rank looks at, and the first of those."""
        exchange = self._exchange
        inbox = exchange.inbox_for(self._lookups)
        exchange.collect(self._lookups, inbox).wait()
        start = sum(exchange.shares(len(self._lookups))[: exchange.rank])
        return inbox[to_device(workers, inbox.device)].double(), start

    def _total(self, part: torch.Tensor) -> torch.Tensor:
        return self._exchange.total(part)

    def _rare_shares(self, workers: Indices) -> Floats:
        """For each table and worker, the share of recent lookups that went to rows which most do not use."""
        counts, start = self._counts(workers)
        typical = counts.sort(0).values[(len(workers) - 1) // 2]
        both = torch.stack([counts * (typical < _RARE * counts), counts])
        spans = [
            (max(hook.first - start, 0), max(hook.first + hook.cells - start, 0)) for hook in self._hooks
        ]
        sums = self._total(torch.stack([both[..., a:b].sum(2) for a, b in spans], 1)).cpu().numpy()
        shares: Floats = sums[0] / np.maximum(sums[1], 1e-9)
        return shares


def _are_ids(value: Any) -> bool:
    """Subclasses of the embeddings take all sorts of things."""
    if type(value) is not torch.Tensor or value.dtype not in (torch.int32, torch.int64):
        return False
    return not (value.is_nested or value.is_meta or is_under_functorch(value))


def _minority(flags: Flags) -> Flags:
    few: Flags = flags & (2 * flags.sum(1, keepdims=True) <= flags.shape[1])
    return few
