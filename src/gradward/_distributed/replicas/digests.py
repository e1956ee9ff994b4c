"""Cryptographic digests of tensors."""

import hashlib
from collections.abc import Mapping

import torch

SIZE = hashlib.sha256().digest_size


def is_plain(value: object) -> bool:
    """Whether its bytes are its value, unlike a sharded, quantised or sparse tensor's."""
    if not isinstance(value, torch.Tensor) or type(value.data) is not torch.Tensor:
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def of_tensor(tensor: torch.Tensor) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}\n".encode())
    if tensor.numel():
        digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy().data)
    return digest.digest()


def of_all(digests: Mapping[str, bytes]) -> bytes:
    whole = hashlib.sha256(b"gradward weights 1\n")
    for name in sorted(digests):
        whole.update(hashlib.sha256(name.encode()).digest() + digests[name])
    return whole.digest()
