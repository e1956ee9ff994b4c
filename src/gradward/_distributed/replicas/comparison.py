"""Compares the ranks' copies of the model by their digests, and repairs those that differ."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.optim import Optimizer

from gradward._core import Flags
from gradward._distributed.exchange import Exchange
from gradward._distributed.hooks import parameters_of
from gradward._distributed.replicas.digests import Digests, combined_digest

# Rounding explains this share of a tensor's length, or this many last places of a short type.
_ROUNDING, _LAST_PLACES = 0.01, 4
_LEAST_VALUE = 1e-3  # The values of a tensor that is all but zero count as this large.
_LEAST_FOR_A_FLIP = 16  # In a smaller tensor, a script too may change just one value.


def is_plain(value: object) -> bool:
    """Whether it is a tensor whose bytes are its value, unlike a sharded, quantised or sparse one."""
    if not isinstance(value, torch.Tensor) or type(value.data) is not torch.Tensor:
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized)


@dataclass
class Differences:
    """The result of one comparison. It is the same on every rank."""

    digest: bytes = b""  # Of what the voters agree on.
    differing: dict[int, list[str]] = field(default_factory=dict)  # The tensors in which each rank differs.
    disputed: list[str] = field(default_factory=list)  # Those on which there is no agreement.
    source: int = 0  # A rank that differs in nothing, if there is one.
    large: set[int] = field(default_factory=set)  # The differing ranks that rounding does not explain.
    by_script: list[str] = field(default_factory=list)  # The tensors that differ by the script's doing.


def compare(
    exchange: Exchange,
    digests: Digests,
    tensors: Mapping[str, torch.Tensor],
    voters: Flags,
    needed: int,
    repair: bool,
    may_differ: Callable[[str, list[int]], bool] = lambda *_: False,
) -> Differences:
    """Vote on each tensor. The commonest value among `voters` stands, if `needed` of them hold it.

    `may_differ` says whether the script may have changed a tensor on those ranks alone. It is then left as it
    is, and out of the digest, unless a single value differs, as after a flipped bit.
    """
    mine = digests(tensors)
    whole = combined_digest(mine)
    if len(set(exchange.all_gather_bytes(whole))) == 1:
        return Differences(whole, source=int(voters.argmax()))
    table = exchange.all_gather_bytes(b"".join(mine.values()))
    found, agreed, large = Differences(), {}, False
    for index, (name, tensor) in enumerate(tensors.items()):
        theirs = [line[index * len(mine[name]) :][: len(mine[name])] for line in table]
        ((best, votes),) = Counter(theirs[rank] for rank in np.flatnonzero(voters)).most_common(1)
        agreed[name] = best
        differing = [rank for rank, digest in enumerate(theirs) if digest != best]
        if votes < needed:
            (found.by_script if may_differ(name, list(range(exchange.size))) else found.disputed).append(name)
        elif differing:
            agreed_value = exchange.broadcast(theirs.index(best), tensor).to(tensor.device)
            if may_differ(name, differing) and not _is_one_flip(exchange, tensor, agreed_value):
                found.by_script.append(name)
                continue
            for rank in differing:
                found.differing.setdefault(rank, []).append(name)
            if exchange.rank in differing:
                large |= not _is_rounding(tensor, agreed_value)
                if repair:
                    tensor.data.copy_(agreed_value)
    found.digest = combined_digest({name: agreed[name] for name in agreed.keys() - found.by_script})
    found.source = next((int(rank) for rank in np.flatnonzero(voters) if rank not in found.differing), 0)
    found.large = {rank for rank, flag in enumerate(exchange.all_gather_bytes(bytes([large]))) if flag[0]}
    return found


def _is_one_flip(exchange: Exchange, tensor: torch.Tensor, agreed_value: torch.Tensor) -> bool:
    if tensor.numel() < _LEAST_FOR_A_FLIP:
        return False
    return all(
        flag[0] for flag in exchange.all_gather_bytes(bytes([int((tensor != agreed_value).sum()) <= 1]))
    )


def _is_rounding(tensor: torch.Tensor, agreed_value: torch.Tensor) -> bool:
    if not tensor.is_floating_point():
        return False
    share = max(_ROUNDING, _LAST_PLACES * torch.finfo(tensor.dtype).eps)
    length = agreed_value.double().norm().clamp(min=_LEAST_VALUE * agreed_value.numel() ** 0.5)
    return bool((agreed_value.double() - tensor.double()).norm() <= share * length)


def copy_optimizer_state(
    exchange: Exchange, optimizers: Sequence[Optimizer], source: int, targets: Sequence[int]
) -> None:
    """Otherwise the momentum of the wrong weights would pull the repaired ones away again."""
    tensors = [
        value
        for optimizer in optimizers
        for parameter in parameters_of(optimizer)
        for _, value in sorted(optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0]))
        if is_plain(value) and value.numel()
    ]
    shapes = hashlib.sha256(repr([(tensor.shape, tensor.dtype) for tensor in tensors]).encode()).digest()
    if len(set(exchange.all_gather_bytes(shapes))) == 1:
        for tensor in tensors:
            agreed_value = exchange.broadcast(source, tensor)
            if exchange.rank in targets:
                tensor.data.copy_(agreed_value)
