"""Nested state as JSON and a flat dict of tensors, which is what safetensors can hold. Nothing is pickled."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gradward._base.errors import ConfigError


class Packer:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._seen: dict[tuple[object, ...], str] = {}
        self._storages: set[int] = set()
        self._sources: list[torch.Tensor] = []  # Kept alive, so that no address is used twice.

    def pack(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor):
            return {"tensor": self._keep(value.detach(), path)}
        if isinstance(value, Mapping):
            pairs = [[self.pack(key, path), self.pack(each, f"{path}.{key}")] for key, each in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list | tuple):
            items = [self.pack(each, f"{path}.{at}") for at, each in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        raise ConfigError(
            f"A checkpoint cannot hold {path}, which is a {type(value).__name__}. The state of the model, "
            "optimizer and scheduler must be tensors, numbers, text, lists and dicts."
        )

    def _keep(self, tensor: torch.Tensor, path: str) -> str:
        """Tied weights are stored once. safetensors refuses any other sharing, so that is copied."""
        key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in self._seen:
            while path in self.tensors:
                path += "_"
            self._seen[key], plain = path, tensor.cpu().contiguous()
            storage = plain.untyped_storage()
            shared = storage.data_ptr() in self._storages or storage.nbytes() != plain.nbytes
            self.tensors[path] = plain.clone() if shared else plain
            self._storages.add(self.tensors[path].untyped_storage().data_ptr())
            self._sources.append(tensor)
        return self._seen[key]


def unpack(tree: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(tree, list):
        return [unpack(each, tensors) for each in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, inside),) = tree.items()
    if tag == "tensor":
        return tensors[inside]
    items = unpack(inside, tensors)
    return tuple(items) if tag == "tuple" else Counter(dict(items)) if tag == "counter" else dict(items)
