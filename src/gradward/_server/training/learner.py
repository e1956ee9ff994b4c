"""Applies updates to the server's model, and shortens or undoes one that raises the validation loss."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradward._base.errors import ConfigError
from gradward._base.torch_compat import is_norm_layer
from gradward._base.user_code import blaming
from gradward._core import median_row, transport_dtype
from gradward._server.protocol.schema import ModelSchema
from gradward._server.protocol.tensors import SharedChunks, chunks, sha256_of
from gradward._server.training.auditor import Auditor
from gradward._server.training.schedule import Schedule

# A loss that has fallen to near zero moves by large factors for no reason, so rises are measured against at
# least this share of the first.
_LEAST_BASELINE = 0.1
_MOVING = ("trained", "buffer")
_MOMENTA = ("momentum_buffer", "exp_avg")
_MOST_HALVINGS = 10


@dataclass(frozen=True)
class LossIncrease:
    """A rise of the validation loss beyond the limit, and how much of the step was kept."""

    before: float
    after: float  # With the whole step.
    kept: float = 0.0  # The share of the step that was made.


class Learner:
    """The server's model, optimizer and scheduler.

    `validation` gives the model's loss on trusted data. A step may raise it by the share `max_rise`.
    """

    def __init__(
        self,
        model: object,
        optimizer: torch.optim.Optimizer,
        scheduler: Any = None,
        validation: Callable[[torch.nn.Module], Any] | None = None,
        max_rise: float = math.inf,
        auditor: Auditor | None = None,
    ) -> None:
        self.schema, self.optimizer = ModelSchema.of(model), optimizer
        self._schedule = Schedule(optimizer, scheduler)
        self._validation, self._max_rise, self.auditor = validation, max_rise, auditor
        self._trained = self.schema.tensors("trained")
        self._began_finite = self._finite()  # A mask may hold -inf on purpose.
        self._rejections = 0
        self.changes: list[str] = []
        self.half_stepped = False  # The optimizer failed in mid-step, so the state is not fit to be saved.
        self.loss: float | None = None  # On the trusted data.
        self._refresh()
        if self.loss is not None and not math.isfinite(self.loss):
            raise ConfigError(f"The model's validation loss is {self.loss} at the start. It must be finite.")
        self.first_loss = self.loss

    @property
    def is_finite(self) -> bool:
        """This reads all the trained weights, as `digest` does."""
        return self._finite() >= self._began_finite

    def digest(self) -> str:
        return sha256_of(self._trained).hexdigest()

    @property
    def rate(self) -> float | None:
        rate = self.optimizer.param_groups[0].get("lr")
        return None if rate is None else float(rate)

    @property
    def is_idle(self) -> bool:
        """Whether every learning rate is 0, as after the end of a schedule."""
        return all(group.get("lr") == 0 for group in self.optimizer.param_groups)

    def frozen(self) -> Iterator[bytes]:
        return chunks(self.schema.tensors("frozen"))

    def reference(self) -> torch.Tensor:
        """The gradient on the trusted data."""
        with torch.enable_grad(), blaming("Rule fltrust needs a validation loss that has a gradient"):
            parts = torch.autograd.grad(self._validated(), self._trained, materialize_grads=True)
        return torch.cat([part.to_dense().flatten().to("cpu", self.schema.dtype) for part in parts])

    def apply(self, update: torch.Tensor, buffers: torch.Tensor) -> LossIncrease | None:
        """`buffers` has the bytes of each sender's. The schedule goes on whatever becomes of the step."""
        before = self.loss if self._max_rise < math.inf else None
        if before is None:
            self._advance(update, buffers)
            self.loss = None if self._validation is None else self._measure()
            return None
        backup = {key: copy.deepcopy(value) for key, value in self.optimizer.state.items()}
        weights = [tensor.detach().to("cpu", copy=True) for tensor in self.schema.tensors(*_MOVING)]
        self._advance(update, buffers)
        if -math.inf < (after := self._measure()) <= self._limit(before):
            self.loss, self._rejections = after, 0
            return None
        # If the loss rises again with new gradients, the steps may merely be too long.
        if self._rejections and (kept := self._shorten(weights, before)):
            return LossIncrease(before, after, kept)
        self._take_back(weights, backup)
        return LossIncrease(before, after)

    def take_snapshot(self) -> None:
        """What workers are sent. It may be a view of the model, so it holds only until the step closes."""
        self.snapshot = SharedChunks(self.schema.tensors(*_MOVING))

    def state(self) -> dict[str, Any]:
        return {**self._schedule.state(), "first_loss": self.first_loss, "rejections": self._rejections}

    def load(self, weights: Mapping[str, Any], state: Mapping[str, Any], step: int) -> None:
        self.changes = self._schedule.load(state, step)
        with blaming("The checkpoint does not fit the factory's model"):
            self.schema.model.load_state_dict(weights)
        self._refresh()
        # The factory may have gained a validation function since.
        self.first_loss = self.first_loss if state["first_loss"] is None else state["first_loss"]
        self._rejections = state["rejections"]

    def _finite(self) -> set[int]:
        return {at for at, tensor in enumerate(self._trained) if tensor.isfinite().all()}

    def _refresh(self) -> None:
        self.loss = None if self._validation is None else self._measure()
        self.take_snapshot()

    def _limit(self, loss: float) -> float:
        return loss + self._max_rise * max(abs(loss), _LEAST_BASELINE * abs(self.first_loss or 0))

    def _advance(self, update: torch.Tensor, buffers: torch.Tensor) -> None:
        self.half_stepped = True
        self._step(update)
        self.half_stepped = False
        _combine_buffers(self.schema, buffers)
        self._schedule.step()

    def _step(self, update: torch.Tensor) -> None:
        for weight, part in zip(self._trained, update.split(list(self.schema.sizes.values())), strict=True):
            part = part.view(weight.shape)
            alike = weight.is_cpu and weight.is_contiguous() and weight.dtype == part.dtype
            weight.grad = part if alike else torch.empty_like(weight).copy_(part)
        try:
            with blaming("The optimizer's step(), which gets no closure, failed"):
                self.optimizer.step()
        finally:
            for weight in self._trained:
                weight.grad = None

    def _shorten(self, weights: list[torch.Tensor], before: float) -> float:
        """Halves the step until it lowers the loss, and returns the share that is left, or else 0.

        Taking it back would also undo the optimizer's warm-up: Adam would make its first step for ever.
        """
        count = len(self._trained)
        _restore(self.schema.tensors("buffer"), weights[count:])
        for halvings in range(1, _MOST_HALVINGS + 1):
            for weight, old in zip(self._trained, weights[:count], strict=True):
                weight.data.lerp_(old.to(weight.device), 0.5)
            if -math.inf < (loss := self._measure()) < before:
                self.loss = loss
                return 0.5**halvings
        return 0.0

    def _take_back(self, weights: list[torch.Tensor], backup: Mapping[torch.Tensor, Any]) -> None:
        _restore(self.schema.tensors(*_MOVING), weights)
        self.optimizer.state.clear()
        self.optimizer.state.update(backup)
        self._rejections += 1
        if self._rejections > 1:  # The momentum may be what raises the loss, and would do so for ever.
            for state in backup.values():
                for momentum in (state[key] for key in _MOMENTA if state.get(key) is not None):
                    momentum.zero_()

    def _measure(self) -> float:
        with torch.no_grad(), blaming("The validation function must turn the model into one loss"):
            return float(self._validated())

    def _validated(self) -> Any:
        model = self.schema.model.eval()
        return self._validation and self._validation(model)


def _restore(tensors: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.detach().copy_(value)


def _combine_buffers(schema: ModelSchema, raw: torch.Tensor) -> None:
    """Set the model's buffers from those that the workers sent. `raw` has a row of bytes for each sender.

    A norm layer's statistics become the median, value by value. Elsewhere that could be a buffer that nobody
    had, such as a permutation with repeats, so a module takes one sender's buffers whole.
    """
    names = [part.name for part in schema.parts if part.kind == "buffer"]
    modules: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
    start = 0
    for name, buffer in zip(names, schema.tensors("buffer"), strict=True):
        if not buffer.numel():
            continue
        sent = raw[:, start : start + buffer.nbytes].clone(memory_format=torch.contiguous_format)
        start += buffer.nbytes
        values = torch.view_as_real(buffer.data) if buffer.is_complex() else buffer.data
        rows = (
            sent if values.dtype == torch.bool else sent.view(values.dtype).to(transport_dtype(values.dtype))
        )
        owner = name.rpartition(".")[0]
        if is_norm_layer(schema.model.get_submodule(owner)) or bool((rows == rows[0]).all()):
            values.copy_(median_row(rows, np.arange(len(rows))).view(values.shape))
        else:
            modules[owner].append((values, rows))
    for members in modules.values():
        deviation = torch.stack([_deviation(rows) for _, rows in members])
        # A queue and its pointer must come from the same sender, unless none is sound in both.
        if (worst := deviation.amax(0)).min() < torch.inf:
            deviation = worst.expand_as(deviation)
        for (values, rows), sender in zip(members, deviation.argmin(1).tolist(), strict=True):
            values.copy_(rows[sender].view(values.shape))


def _deviation(rows: torch.Tensor) -> torch.Tensor:
    """How far each row is from the median in its worst value, as a multiple of what is typical."""
    middle = median_row(rows, np.arange(len(rows)))
    same = (rows == middle) | (rows.isnan() & middle.isnan())
    gaps = (rows.double() - middle.double()).abs_().masked_fill_(same, 0).nan_to_num_(torch.inf, torch.inf)
    gaps = gaps.amax(1)
    return torch.where(
        gaps > 0, (gaps / gaps.sort().values[len(gaps) // 2]).nan_to_num(torch.inf, torch.inf), 0
    )
