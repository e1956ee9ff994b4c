"""A model's schema, which worker and server compare by digest, so that no tensor is described on the wire."""

import functools
import hashlib
import json
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import nn

from gradward._base.errors import ConfigError
from gradward._base.torch_compat import uncompiled

_TRAINED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Part(NamedTuple):
    """One tensor of a model."""

    name: str
    kind: str  # trained, frozen or buffer
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.kind}, {self.dtype} of shape {tuple(self.shape)}"


@dataclass(frozen=True)
class ModelSchema:
    """The names, shapes and types of a model's parameters and buffers, in the order that they are sent."""

    model: nn.Module
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, model: object) -> Self:
        model = uncompiled(model)  # torch.compile's wrapper renames everything.
        if not isinstance(model, nn.Module):
            raise ConfigError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        saved = model.state_dict(keep_vars=True)
        tensors = [(n, "trained" if p.requires_grad else "frozen", p) for n, p in model.named_parameters()]
        buffers = [(name, "buffer", buffer) for name, buffer in model.named_buffers() if name in saved]
        parts = tuple(_part(*each) for each in (*tensors, *buffers))
        if not any(tensor.requires_grad and tensor.numel() for _, _, tensor in tensors):
            raise ConfigError("The model has no parameter that requires a gradient, so nothing would train.")
        return cls(model, parts)

    def tensors(self, *kinds: str) -> list[torch.Tensor]:
        """Looked up afresh, since a module may have put a new buffer in an old one's place."""
        found = dict(self.model.named_buffers(remove_duplicate=False)) if "buffer" in kinds else {}
        found |= dict(self.model.named_parameters())
        tensors = []
        for part in (part for kind in kinds for part in self.parts if part.kind == kind):
            tensor = found.get(part.name)
            if tensor is None or (_name(tensor.dtype), tensor.shape) != (part.dtype, part.shape):
                raise ConfigError(
                    f"{part.name!r} was {part}, and has changed since. On a server the model's tensors must "
                    "keep their shapes and types."
                )
            tensors.append(tensor)
        return tensors

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return {part.name: torch.Size(part.shape).numel() for part in self.parts if part.kind == "trained"}

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """Of a flattened gradient."""
        return functools.reduce(torch.promote_types, {tensor.dtype for tensor in self.tensors("trained")})

    def nbytes(self, *kinds: str) -> int:
        return sum(tensor.nbytes for tensor in self.tensors(*kinds))

    @functools.cached_property
    def submission_bytes(self) -> int:
        return sum(self.sizes.values()) * self.dtype.itemsize + self.nbytes("buffer")

    @functools.cached_property
    def text(self) -> bytes:
        return json.dumps(self.parts, separators=(",", ":")).encode()

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()

    def difference(self, text: bytes, whose: str) -> str:
        """The first way in which this model is unlike the one that `text` describes."""
        theirs = {
            name: Part(name, kind, dtype, tuple(shape)) for name, kind, dtype, shape in json.loads(text)
        }
        mine = {part.name: part for part in self.parts}
        for name in mine | theirs:
            if name not in theirs or name not in mine:
                return f"{name!r} is only {'here' if name in mine else f'in {whose}'}"
            if mine[name] != theirs[name]:
                return f"{name!r} is {mine[name]} here, and {theirs[name]} in {whose}"
        return "its tensors are defined in another order"


def _part(name: str, kind: str, tensor: torch.Tensor) -> Part:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.is_meta or tensor.is_quantized:
        raise ConfigError(
            f"{name!r} is not a plain tensor with values. Give the whole model, not sharded or quantised, "
            "and run lazy layers once first."
        )
    if kind == "trained" and tensor.dtype not in _TRAINED:
        raise ConfigError(f"{name!r} is {tensor.dtype}. A server trains real floats of 16 to 64 bits.")
    return Part(name, kind, _name(tensor.dtype), tuple(tensor.shape))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
