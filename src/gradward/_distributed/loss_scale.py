"""The job's `GradScaler`, which explains gradients that overflow."""

import gc
import inspect
import weakref
from collections.abc import Callable, Iterator

import torch
from torch.amp.grad_scaler import GradScaler

from gradward._base.torch_compat import optimizers_of, scale_of, steps_since_growth
from gradward._distributed.exchange import Exchange

_DEPTH = 16  # Frames between a hook and the scaler's step.


class LossScale:
    """Reads and adjusts the loss scale. Unless a scaler is given, it finds the one in use by itself."""

    def __init__(self, given: GradScaler | None) -> None:
        self.given = given
        self.source: Callable[[], torch.Tensor] | None = None  # Of a framework that scales the loss itself.
        self._serving: list[weakref.ref[GradScaler]] | None = None
        self._unrelated: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self.owed = 0  # Halvings that a named worker caused.

    @property
    def scaler(self) -> GradScaler | None:
        """The one in use. Until an optimizer has stepped, any in this process that has scaled a loss."""
        if self._serving is None or any(reference() is None for reference in self._serving):
            self._search()
        return next(self._alive(), None)

    @property
    def value(self) -> torch.Tensor | None:
        if self.source is not None:
            return self.source()
        return None if (scaler := self.scaler) is None else scale_of(scaler)

    def look_again(self, exchange: Exchange) -> float:
        """The scale on most ranks, or 0. A scaler that is new may overflow before any optimizer sees it."""
        self._search()
        mine = self.value
        mine = torch.zeros(1, device=exchange.device) if mine is None else mine.to(exchange.device)
        return float(exchange.all_gather(mine.float()).median())

    def note_step(self, optimizers: set[int]) -> None:
        """Called from within an optimizer's step, when a scaler that serves it has unscaled its gradients."""
        known = list(self._alive())
        serving = [each for each in known if not optimizers.isdisjoint(optimizers_of(each))]
        serving = serving or [each for each in _calling_scalers() if each.is_enabled()]
        self._unrelated.update(each for each in known if each not in serving)
        self._unrelated.difference_update(serving)
        self._serving = list(map(weakref.ref, serving))

    def _alive(self) -> Iterator[GradScaler]:
        return (scaler for reference in self._serving or () if (scaler := reference()) is not None)

    def _search(self) -> None:
        scalers = _all_scalers() if self.given is None else [self.given]
        used = (each for each in scalers if scale_of(each) is not None)
        self._serving = [weakref.ref(each) for each in used if each not in self._unrelated]

    def repay(self) -> None:
        """Have the next update() grow the scale. Setting it now would spoil the unscaling of this step."""
        scaler = self.scaler if self.owed else None
        if scaler is not None and (counter := steps_since_growth(scaler)) is not None:
            counter.fill_(scaler.get_growth_interval() - 1)
            self.owed -= 1

    def follow(self, exchange: Exchange, source: int) -> None:
        """Take over the scale of `source`, after steps that this rank's scaler has missed."""
        scaler, self.owed = self.scaler, 0
        pair = () if scaler is None else (scale_of(scaler), steps_since_growth(scaler))
        if all(flag[0] for flag in exchange.all_gather_bytes(bytes([len(pair)]))):
            for tensor in pair:
                if tensor is not None:
                    tensor.copy_(exchange.broadcast(source, tensor))


def _all_scalers() -> list[GradScaler]:
    kinds = [GradScaler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    # Not gc.get_objects(): holding a tuple that another thread is still building breaks that thread.
    return [item for item in gc.get_referrers(*kinds) if issubclass(type(item), GradScaler)]


def _calling_scalers() -> list[GradScaler]:
    frame = inspect.currentframe()
    for _ in range(_DEPTH):
        if frame is None:
            break
        if frame.f_globals.get("__name__") == GradScaler.__module__ and "self" in frame.f_locals:
            return [frame.f_locals["self"]]
        frame = frame.f_back
    return []
