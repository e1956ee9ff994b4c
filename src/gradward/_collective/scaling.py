"""Finds the job's GradScaler, so that nobody has to hand it over."""

import gc
import weakref

import torch
from torch.amp.grad_scaler import GradScaler

from gradward._collective.exchange import Exchange


class LossScale:
    def __init__(self) -> None:
        self._found: list[weakref.ref[GradScaler]] | None = None
        self._serving: list[weakref.ref[GradScaler]] = []
        self.owed = 0  # Halvings that a named worker caused.

    @property
    def scaler(self) -> GradScaler | None:
        """The one in use. Until an optimizer has stepped, any in this process that has scaled a loss."""
        if self._found is None:
            # The first steps may all overflow, and then no optimizer is called that could tell us.
            self._found = list(map(weakref.ref, _all_scalers()))
            self._serving = self._found
        alive = (reference() for reference in self._serving)
        return next((s for s in alive if s is not None and getattr(s, "_scale", None) is not None), None)

    @property
    def value(self) -> torch.Tensor | None:
        return None if (scaler := self.scaler) is None else scaler._scale

    def note_step(self, optimizers: set[int]) -> None:
        """Called from within an optimizer's step, when a scaler that serves it has it on its books."""
        self._serving = [
            reference
            for reference in self._found or ()
            if not optimizers.isdisjoint(getattr(reference(), "_per_optimizer_states", ()))
        ]

    def repay(self) -> None:
        """Have the next update() grow the scale. Setting it now would spoil the unscaling of this step."""
        scaler = self.scaler if self.owed else None
        if scaler is not None and scaler._growth_tracker is not None:
            scaler._growth_tracker.fill_(scaler.get_growth_interval() - 1)
            self.owed -= 1

    def follow(self, exchange: Exchange, source: int) -> None:
        """Take over the scale of `source`, after steps that this rank's scaler has missed."""
        scaler, self.owed = self.scaler, 0
        pair = () if scaler is None else (scaler._scale, scaler._growth_tracker)
        if all(flag[0] for flag in exchange.everyones_bytes(bytes([len(pair)]))):
            for tensor in pair:
                if tensor is not None:
                    tensor.copy_(exchange.from_rank(source, tensor))


def _all_scalers() -> list[GradScaler]:
    kinds = [GradScaler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    # Not gc.get_objects(): holding a tuple that another thread is still building breaks that thread.
    return [item for item in gc.get_referrers(*kinds) if issubclass(type(item), GradScaler)]
