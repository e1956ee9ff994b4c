"""A pretended CUDA device, which lists every point at which the host would wait for a real one.

    with PretendedDevice() as device:
        guard.step(device.holding(rows))
    assert [wait.kind for wait in device.waits] == ["read"]

All tensors are in host memory. Inside the block, those that were put on the device or computed from such
say that they are on `cuda:0`, so the code takes its CUDA branches, and mixing them with host tensors is an
error as it is there. It watches the thread that entered it. It cannot see a wait inside a CUDA library,
and `backward()` hides its hooks from it: enter it within a hook.
"""

import contextlib
import functools
from dataclasses import dataclass
from typing import Literal

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


@dataclass(frozen=True)
class Wait:
    kind: Literal["read", "upload"]  # An upload waits unless it is from pinned memory and `non_blocking`.
    by: str
    values: int


class PretendedDevice(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.waits: list[Wait] = []
        self.launches = 0  # Operations on the device, other than views.

    def __enter__(self):
        self.enter_context(_Operations(self))
        self.enter_context(_Calls(self))
        return self

    def holding(self, tensor):
        """The same tensor, which with all that share its memory is on the device from now on."""
        return _put(tensor, "device")


def unwatched(function):
    """For what stands in for the device's own work, such as Triton's interpreter."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return function(*args, **kwargs)

    return run


def _put(tensor, place):
    tensor.untyped_storage().pretended_place = place
    return tensor


def _place(tensor):
    return getattr(tensor.untyped_storage(), "pretended_place", "host")


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _is_cuda(value):
    return isinstance(value, str | torch.device) and torch.device(value).type == "cuda"


class _Calls(TorchFunctionMode):
    """Sees what names a device, and the ways out of torch."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        there = bool(args) and isinstance(args[0], torch.Tensor) and _place(args[0]) == "device"
        if name == "__get__" and there:
            pretended = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(func.__self__, "__name__", None)) in pretended:
                return pretended[attribute]
        if name in ("numpy", "__array__") and there:
            raise TypeError("A tensor on the device cannot be turned into an array.")
        if name == "tolist" and there:
            self.device.waits.append(Wait("read", name, args[0].numel()))
        if name == "pin_memory":
            return _put(args[0].clone(), "pinned")
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *args, **kwargs)
        if name in ("tensor", "as_tensor", "asarray") and _is_cuda(kwargs.get("device")):
            return self._moved("cuda", func(*args, **kwargs | {"device": "cpu"}))
        if name == "new_tensor" and there:
            return self._moved("cuda", torch.tensor(args[1], **{"dtype": args[0].dtype} | kwargs))
        if _is_cuda(kwargs.get("device")):
            self.device.launches += 1
            return _put(func(*args, **kwargs | {"device": "cpu"}), "device")
        return func(*args, **kwargs)

    def _moved(self, name, tensor, *args, non_blocking=False, copy=False, **kwargs):
        there, dtype = _place(tensor) == "device", tensor.dtype
        wanted = there if name == "to" else name == "cuda"
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor):
                wanted, dtype = _place(value) == "device", value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device):
                wanted = _is_cuda(value)
        if wanted == there:
            return tensor.to(dtype, copy=copy)
        if there or not (non_blocking and _place(tensor) == "pinned"):
            self.device.waits.append(Wait("read" if there else "upload", name, tensor.numel()))
        return _put(tensor.to(dtype, copy=True), "device" if wanted else "host")


class _Operations(TorchDispatchMode):
    """Sees every operation, also those within others, and keeps results on the device of their inputs."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or the first operation imports it, which takes seconds.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            result, inputs = func(*args, **kwargs), _tensors(args, kwargs)
            if any(_place(tensor) == "device" for tensor in inputs):
                self.device.launches += not func.is_view
                self.device.waits += _waits(func, args, inputs)
                if func.overloadpacket is not aten.copy_:
                    for tensor in _tensors(result):
                        _put(tensor, "device")
        return result


def _waits(func, args, inputs):
    name, family = str(func), func.overloadpacket
    strays = [tensor for tensor in inputs if _place(tensor) != "device"]
    if family is aten.copy_ and strays:
        if _place(args[0]) != "device":
            return [Wait("read", name, args[1].numel())]
        hurried = _place(args[1]) == "pinned" and any(args[2:])
        return [] if hurried else [Wait("upload", name, args[1].numel())]
    if family in _INDEXING:
        if _place(args[0]) != "device":
            raise RuntimeError(f"{name} was given indices on the device for a tensor on the host.")
        masks = [index for index in _tensors(args[1]) if index.dtype == torch.bool]
        return [Wait("read", name, 1) for _ in masks] + [Wait("upload", name, t.numel()) for t in strays]
    if any(tensor.ndim for tensor in strays):
        raise RuntimeError(f"{name} was given tensors both on the device and on the host.")
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
        return [Wait("read", name, 1)]
    return []
