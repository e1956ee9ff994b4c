"""Saves nested state as a signed safetensors file, which appears whole or not at all. Nothing is pickled."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from gradward._base.errors import ArtefactError, ConfigError, unknown_version
from gradward._base.files import replacing
from gradward._base.signing import Signer, fingerprint, signed_by
from gradward._server.protocol.tensors import sha256_of

VERSION = "2"
_READS = "1", VERSION  # The state of version 1 lacks some keys.


def write_signed(path: Path, kind: str, state: Mapping[str, Any], signer: Signer) -> None:
    """A tensor's name is its path in `state`, such as `model.hidden.weight`."""
    packer = Packer()
    tree = json.dumps({key: packer.pack(value, key) for key, value in state.items()}, separators=(",", ":"))
    signature = signer.sign(_domain(kind, VERSION), _digest(tree, packer.tensors)).decode()
    metadata = {"gradward": kind, "version": VERSION, "state": tree, "key": signer.public, "sig": signature}
    write_tensors(path, packer.tensors, metadata)


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    with replacing(path, 0o600) as partial:  # A checkpoint holds the secret key of the guard's sketches.
        try:
            save_file(tensors, partial, {"format": "pt", **metadata})
        except SafetensorError as error:
            raise OSError(0, str(error), str(path)) from None


def read_signed(path: Path, kind: str, public: str) -> dict[str, Any]:
    """Nothing of the state is parsed before the signature has been checked."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ArtefactError(f"{path} is damaged, or cannot be read: {error}.") from None
    if metadata.get("gradward") != kind:
        raise ArtefactError(f"{path} is not a {kind} of gradward's.")
    if (version := metadata.get("version", "")) not in _READS:
        raise unknown_version(path, repr(version), VERSION)
    if (key := metadata.get("key", "")) != public:
        raise ArtefactError(
            f"{path} was signed by the key {fingerprint(key)!r}, and this job's is {fingerprint(public)!r}. "
            "If the job's key has changed, set checkpoints.key to the old one."
        )
    tree = metadata.get("state", "")
    if not signed_by(
        public, _domain(kind, version), _digest(tree, tensors), metadata.get("sig", "").encode()
    ):
        raise ArtefactError(f"{path} has been altered or damaged since it was signed.")
    # The tensors may be views of the mapped file, which is pruned while the job runs.
    copies = {name: tensors.pop(name).clone() for name in list(tensors)}
    return {key: unpack(value, copies) for key, value in json.loads(tree).items()}


def _domain(kind: str, version: str) -> bytes:
    return f"gradward {kind} {version}\n".encode()


def _digest(tree: str, tensors: Mapping[str, torch.Tensor]) -> bytes:
    names = sorted(tensors)
    index = [
        [name, str(tensors[name].dtype).removeprefix("torch."), list(tensors[name].shape)] for name in names
    ]
    digest = hashlib.sha256(json.dumps([tree, index], separators=(",", ":")).encode())
    return sha256_of((tensors[name] for name in names), digest).digest()


class Packer:
    """Splits nested state into JSON and a flat dict of tensors, which is what safetensors can hold."""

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
    """The inverse of `Packer.pack`."""
    if isinstance(tree, list):
        return [unpack(each, tensors) for each in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, inside),) = tree.items()
    if tag == "tensor":
        return tensors[inside]
    items = unpack(inside, tensors)
    return tuple(items) if tag == "tuple" else Counter(dict(items)) if tag == "counter" else dict(items)
