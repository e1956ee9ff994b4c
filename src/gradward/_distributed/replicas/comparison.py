"""Compares the ranks' copies of the model, and brings those that differ back in line."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.optim import Optimizer

from gradward._core.arrays import Flags
from gradward._distributed.exchange import Exchange
from gradward._distributed.hooks import parameters_of
from gradward._distributed.replicas import digests

# Rounding explains this share of a tensor's length, or this many last places of a short type.
_ROUNDING, _LAST_PLACES = 0.01, 4
_LEAST_VALUE = 1e-3  # The values of a tensor that is all but zero count as this large.
_LEAST_FOR_A_FLIP = 16  # In a smaller tensor, a script too may change just one value.


@dataclass
class Differences:
    digest: bytes = b""  # Of what the voters agree on.
    odd: dict[int, list[str]] = field(default_factory=dict)  # The tensors in which each rank differs.
    split: list[str] = field(default_factory=list)  # Those on which there is no agreement.
    source: int = 0  # A rank that differs in nothing, if there is one.
    large: set[int] = field(default_factory=set)  # The odd ranks that rounding does not explain.
    own: list[str] = field(default_factory=list)  # The tensors that differ by the script's doing.


def compare(
    exchange: Exchange,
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
    mine = {name: digests.of_tensor(tensor) for name, tensor in tensors.items()}
    whole = digests.of_all(mine)
    if len(set(exchange.all_gather_bytes(whole))) == 1:
        return Differences(whole, source=int(voters.argmax()))
    table = exchange.all_gather_bytes(b"".join(mine.values()))
    found, agreed, large = Differences(), {}, False
    for index, (name, tensor) in enumerate(tensors.items()):
        theirs = [line[index * digests.SIZE : (index + 1) * digests.SIZE] for line in table]
        ((best, votes),) = Counter(theirs[rank] for rank in np.flatnonzero(voters)).most_common(1)
        agreed[name] = best
        odd = [rank for rank, digest in enumerate(theirs) if digest != best]
        if votes < needed:
            (found.own if may_differ(name, list(range(exchange.size))) else found.split).append(name)
        elif odd:
            right = exchange.broadcast(theirs.index(best), tensor).to(tensor.device)
            if may_differ(name, odd) and not _is_one_flip(exchange, tensor, right):
                found.own.append(name)
                continue
            for rank in odd:
                found.odd.setdefault(rank, []).append(name)
            if exchange.rank in odd:
                large |= not _is_rounding(tensor, right)
                if repair:
                    tensor.data.copy_(right)
    found.digest = digests.of_all({name: agreed[name] for name in agreed.keys() - found.own})
    found.source = next((int(rank) for rank in np.flatnonzero(voters) if rank not in found.odd), 0)
    found.large = {rank for rank, flag in enumerate(exchange.all_gather_bytes(bytes([large]))) if flag[0]}
    return found


def _is_one_flip(exchange: Exchange, tensor: torch.Tensor, right: torch.Tensor) -> bool:
    if tensor.numel() < _LEAST_FOR_A_FLIP:
        return False
    return all(said[0] for said in exchange.all_gather_bytes(bytes([int((tensor != right).sum()) <= 1])))


def _is_rounding(tensor: torch.Tensor, right: torch.Tensor) -> bool:
    if not tensor.is_floating_point():
        return False
    share = max(_ROUNDING, _LAST_PLACES * torch.finfo(tensor.dtype).eps)
    length = right.double().norm().clamp(min=_LEAST_VALUE * right.numel() ** 0.5)
    return bool((right.double() - tensor.double()).norm() <= share * length)


def copy_optimizer_state(
    exchange: Exchange, optimizers: Sequence[Optimizer], source: int, targets: Sequence[int]
) -> None:
    """Otherwise the momentum of the wrong weights would pull the repaired ones away again."""
    tensors = [
        value
        for optimizer in optimizers
        for parameter in parameters_of(optimizer)
        for _, value in sorted(optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0]))
        if digests.is_plain(value) and value.numel()
    ]
    shapes = hashlib.sha256(repr([(tensor.shape, tensor.dtype) for tensor in tensors]).encode()).digest()
    if len(set(exchange.all_gather_bytes(shapes))) == 1:
        copy_tensors(exchange, tensors, source, targets)


def copy_tensors(
    exchange: Exchange, tensors: Sequence[torch.Tensor], source: int, targets: Sequence[int]
) -> None:
    for tensor in tensors:
        right = exchange.broadcast(source, tensor)
        if exchange.rank in targets:
            tensor.data.copy_(right)
