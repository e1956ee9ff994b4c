"""The server's model and optimizer: applies an update, and takes it back if it does damage."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradward._aggregation.buffers import carrier, middle_row
from gradward._errors import ConfigError
from gradward._protocol.auditor import Auditor
from gradward._protocol.blueprint import Blueprint
from gradward._protocol.bodies import Filler, SharedChunks, chunks
from gradward._user_code import blaming

# A loss that has fallen to near zero moves by large factors for no reason, so rises are measured against at
# least this share of the first.
_LEAST_YARDSTICK = 0.1
_MOMENTA = ("momentum_buffer", "exp_avg")


@dataclass(frozen=True)
class Damage:
    before: float
    after: float


class Learner:
    """`validation` gives the model's loss on trusted data. A step may raise it by the share `max_rise`."""

    def __init__(
        self,
        model: object,
        optimizer: torch.optim.Optimizer,
        scheduler: Any = None,
        validation: Callable[[torch.nn.Module], Any] | None = None,
        max_rise: float = math.inf,
        auditor: Auditor | None = None,
    ) -> None:
        self.blueprint, self.optimizer, self.scheduler = Blueprint.of(model), optimizer, scheduler
        self._validation, self._max_rise, self.auditor = validation, max_rise, auditor
        self._trained = self.blueprint.tensors("trained")
        self._rejections = 0
        self._options = list(map(_plain_options, optimizer.param_groups))  # As the factory set them.
        self.remarks: list[str] = []
        self.loss: float | None = None  # On the trusted data.
        self._refresh()
        self._first_loss = self.loss

    @property
    def rate(self) -> float | None:
        rate = self.optimizer.param_groups[0].get("lr")
        return None if rate is None else float(rate)

    def frozen(self) -> Iterator[bytes]:
        return chunks(self.blueprint.tensors("frozen"))

    def reference(self) -> torch.Tensor:
        """The gradient on the trusted data."""
        with torch.enable_grad(), blaming("Rule fltrust needs a validation loss that has a gradient"):
            parts = torch.autograd.grad(self._validated(), self._trained, materialize_grads=True)
        return torch.cat([part.to_dense().flatten().to("cpu", self.blueprint.dtype) for part in parts])

    def apply(self, update: torch.Tensor, buffers: torch.Tensor) -> Damage | None:
        """`buffers` has the bytes of each sender's. With damage, all but the schedule is as it was."""
        guarded = self.loss is not None and self._max_rise < math.inf
        backup = {key: copy.deepcopy(value) for key, value in self.optimizer.state.items()} if guarded else {}
        weights = list(self.snapshot) if guarded else []
        self._step(update)
        self._combine(buffers)
        damage, loss = None, self._measure()
        if guarded and loss is not None and self.loss is not None and not loss <= self._limit(self.loss):
            damage = Damage(self.loss, loss)
            self._take_back(weights, backup)
        else:
            self.loss, self._rejections = loss, 0
        if self.scheduler is not None:
            with blaming("The scheduler's step(), which gets no argument, failed"):
                self.scheduler.step()
        return damage

    def take_snapshot(self) -> None:
        """What workers are sent. It may be a view of the model, so it holds only until the step closes."""
        self.snapshot = SharedChunks(self.blueprint.tensors("trained", "buffer"))

    def state(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "optimizer_type": type(self.optimizer).__name__,
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "options": self._options,
            "first_loss": self._first_loss,
            "rejections": self._rejections,
        }

    def load(self, weights: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        saved = state["optimizer_type"], state["scheduler"] is not None
        if saved != (type(self.optimizer).__name__, self.scheduler is not None):
            raise ConfigError(
                f"The checkpoint is of {saved[0]} {'with' if saved[1] else 'without'} a scheduler, and the "
                "factory now makes something else. Put it back, or choose a new run_dir."
            )
        with blaming("The checkpoint does not fit the factory's optimizer"):
            self.blueprint.model.load_state_dict(weights)
            self.optimizer.load_state_dict(state["optimizer"])
            if self.scheduler is not None:
                self.scheduler.load_state_dict(state["scheduler"])
        self._take_up_changes(state["options"])
        self._refresh()
        self._first_loss, self._rejections = state["first_loss"], state["rejections"]

    def _take_up_changes(self, before: list[dict[str, Any]]) -> None:
        """Loading has put the old learning rate and the like back. A scheduler would do so again."""
        for group, old, new in zip(self.optimizer.param_groups, before, self._options, strict=True):
            if changed := {key: value for key, value in new.items() if old.get(key, value) != value}:
                words = ", ".join(f"{key} from {old[key]} to {value}" for key, value in changed.items())
                if self.scheduler is None:
                    group.update(changed)
                    self.remarks.append(f"The factory has changed {words}. The job goes on with that.")
                else:
                    self.remarks.append(
                        f"The factory has changed {words}, which is IGNORED: the checkpoint's schedule goes "
                        "on."
                    )
        if self.scheduler is not None:
            self._options = before

    def _refresh(self) -> None:
        self.loss = self._measure()
        self.take_snapshot()
        if self.loss is not None and not math.isfinite(self.loss):
            raise ConfigError(f"The model's validation loss is {self.loss} at the start. It must be finite.")

    def _limit(self, loss: float) -> float:
        return loss + self._max_rise * max(abs(loss), _LEAST_YARDSTICK * abs(self._first_loss or 0))

    def _step(self, update: torch.Tensor) -> None:
        for weight, part in zip(
            self._trained, update.split(list(self.blueprint.sizes.values())), strict=True
        ):
            part = part.view(weight.shape)
            alike = weight.is_cpu and weight.is_contiguous() and weight.dtype == part.dtype
            weight.grad = part if alike else torch.empty_like(weight).copy_(part)
        try:
            with blaming("The optimizer's step(), which gets no closure, failed"):
                self.optimizer.step()
        finally:
            for weight in self._trained:
                weight.grad = None

    def _combine(self, raw: torch.Tensor) -> None:
        start = 0
        for buffer in self.blueprint.tensors("buffer"):
            if not buffer.numel():
                continue
            sent, start = (
                raw[:, start : start + buffer.nbytes].clone(memory_format=torch.contiguous_format),
                start + buffer.nbytes,
            )
            values = torch.view_as_real(buffer.data) if buffer.is_complex() else buffer.data
            rows = sent if values.dtype == torch.bool else sent.view(values.dtype).to(carrier(values.dtype))
            values.copy_(middle_row(rows, np.arange(len(rows))).view(values.shape))

    def _take_back(self, weights: list[bytes], backup: Mapping[torch.Tensor, Any]) -> None:
        filler = Filler(self.blueprint.tensors("trained", "buffer"))
        for chunk in weights:
            filler.feed(chunk)
        self.optimizer.state.clear()
        self.optimizer.state.update(backup)
        self._rejections += 1
        if self._rejections > 1:  # The momentum may be what does the damage, and would do it for ever.
            for state in backup.values():
                for momentum in (state[key] for key in _MOMENTA if state.get(key) is not None):
                    momentum.zero_()

    def _measure(self) -> float | None:
        if self._validation is None:
            return None
        with torch.no_grad(), blaming("The validation function must turn the model into one loss"):
            return float(self._validated())

    def _validated(self) -> Any:
        model = self.blueprint.model.eval()
        return self._validation and self._validation(model)


def _plain_options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
