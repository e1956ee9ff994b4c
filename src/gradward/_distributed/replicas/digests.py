"""Digests of tensors: SHA-256 where a rank may lie, and a keyed sum on the device where it may only err."""

import hashlib
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch

from gradward._core import to_device

Digests = Callable[[Mapping[str, torch.Tensor]], dict[str, bytes]]  # Equally long ones, by name.

_ROW = 1 << 12  # Words.
_CPU_ROWS, _DEVICE_ROWS = 1 << 5, 1 << 10  # At a time.


def tensor_digest(tensor: torch.Tensor) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}\n".encode())
    if tensor.numel():
        digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy().data)
    return digest.digest()


def combined_digest(digests: Mapping[str, bytes]) -> bytes:
    """One digest of several named ones, whatever their order."""
    whole = hashlib.sha256(b"gradward weights 1\n")
    for name in sorted(digests):
        whole.update(hashlib.sha256(name.encode()).digest() + digests[name])
    return whole.digest()


def sha256_digests(tensors: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
    return {name: tensor_digest(tensor) for name, tensor in tensors.items()}


class KeyedSums:
    """Sums a tensor's 32-bit words, each times a keyed odd factor, modulo 2 ** 64.

    Any change within one word changes the sum. A change of several that is made without the key leaves it
    the same with a chance of about one in a billion, or less.
    """

    def __init__(self, key: str, device: torch.device) -> None:
        drawn = np.frombuffer(hashlib.shake_256(key.encode()).digest(8 * (_ROW + 2)), dtype="<i8") | 1
        self._factors, self._first, self._second = to_device(drawn[2:], device), int(drawn[0]), int(drawn[1])

    def __call__(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
        sums = self._each(tensors.values()).cpu().numpy()
        return {name: each.tobytes() for name, each in zip(tensors, sums, strict=True)}

    def of_all(self, tensors: Iterable[torch.Tensor]) -> torch.Tensor:
        """One sum of them all, left on the device."""
        return self._weighted(self._each(tensors), 0)

    def _each(self, tensors: Iterable[torch.Tensor]) -> torch.Tensor:
        sums = [self._of(tensor) for tensor in tensors]
        return torch.stack(sums) if sums else self._factors[:0]

    def _of(self, tensor: torch.Tensor) -> torch.Tensor:
        factors, values = self._factors, tensor.detach().resolve_conj().resolve_neg().flatten().contiguous()
        if (words := values.view(torch.uint8) if len(values) else values.byte()).storage_offset() % 4:
            words = words.clone()
        words = words if len(words) % 4 or not len(words) else words.view(torch.int32)
        rows, rest = words.tensor_split([len(words) // _ROW * _ROW])
        total = (rest.to(factors.device) * factors[: len(rest)]).sum()
        most = _CPU_ROWS if factors.is_cpu else _DEVICE_ROWS
        for first in range(0, len(rows) // _ROW, most):
            piece = rows.view(-1, _ROW)[first : first + most].to(factors.device)
            total += self._weighted((piece * factors).sum(1), first)
        return total

    def _weighted(self, sums: torch.Tensor, first: int) -> torch.Tensor:
        """Their sum, with a factor for each that comes from its number, counted from `first`."""
        mixed = torch.arange(first + 1, first + 1 + len(sums), device=sums.device) * self._first
        return (sums * ((mixed ^ (mixed >> 29)) * self._second | 1)).sum()
