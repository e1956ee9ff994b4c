"""Makes sure that every optimizer step is on gradients that came through the guard, and counts them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradward._base.errors import ConfigError, GradwardError, QuorumError
from gradward._core.privacy import OPACUS_REFUSAL
from gradward._distributed.eager import eager
from gradward._distributed.loss_scale import LossScale

Gate = Literal["refuse", "report", "count"]  # What becomes of a step that bypassed the guard.


def innermost(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate, Lightning and the like."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    return optimizer


def held(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class OptimizerStepHooks:
    """Stands before `optimizer.step()`. It calls `on_step` and `on_stepped` around each step it admits."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        parameters: Sequence[torch.Tensor],
        gate: Gate,
        on_step: Callable[[Optimizer, bool], None],
        on_stepped: Callable[[], None],
    ) -> None:
        self.optimizers: list[Optimizer] = []
        self.scale = LossScale()
        self.steps = self.guarded_steps = 0
        self.unused_updates = 0  # Since the last step.
        self.stray = False  # Gradients have been added to since the guard last saw them.
        self.mixed = False  # A backward pass since the last step has carried one rank's loss to the others.
        self._was_mixed = False
        self.refusal: GradwardError | None = None
        self._ours = set(map(id, parameters))
        self._gate, self._on_step, self._on_stepped = gate, on_step, on_stepped
        self._fresh: set[int] = set()  # The optimizers that have yet to step on the last update.
        self._skipped = False
        self._admitted: bool | None = None  # Whether the step under way is guarded. None: it does not count.
        self._handles: list[RemovableHandle] = []
        self.stand_before(optimizers)

    def stand_before(self, optimizers: Sequence[Optimizer]) -> None:
        self.remove()
        self.optimizers[:] = map(innermost, optimizers)  # Others hold this list.
        self._ids = {id(optimizer) for optimizer in (*optimizers, *self.optimizers)}
        self._fresh = set(map(id, self.optimizers)) if self._fresh else set()
        self._handles = [
            handle
            for optimizer in self.optimizers
            for handle in (
                optimizer.register_step_pre_hook(self._before),
                optimizer.register_step_post_hook(self._after),
            )
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @property
    def awaits_step(self) -> bool:
        """Whether the last update is sound, and no optimizer has stepped on it."""
        return self.unused_updates > 0 and not self._skipped and self.refusal is None

    def note_update(self, skipped: bool) -> None:
        self._fresh = set(map(id, self.optimizers))
        self.stray, self.refusal, self._skipped = False, None, skipped
        self.unused_updates += not skipped

    @eager
    def _before(self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        positional = len(arguments) > 1 and callable(arguments[1])
        closure = arguments[1] if positional else keywords.get("closure")
        if closure is None:
            self._admit(optimizer)
            return None

        def checked(*given: Any, **named: Any) -> Any:  # The backward pass runs inside the step.
            loss = closure(*given, **named)
            self._admit(optimizer)
            return loss

        if positional:
            return (arguments[0], checked, *arguments[2:]), keywords
        return arguments, {**keywords, "closure": checked}

    @eager
    def _admit(self, optimizer: Optimizer) -> None:
        self._admitted = None
        # Zero gradients are not enough for a caller that swallows the error: momentum would still move.
        if self.refusal is not None:
            raise self.refusal
        # An optimizer of Opacus's, put around ours after protect(), has replaced the guard's update by now.
        first = next((each for each in held(optimizer) if each.requires_grad), None)
        if self._gate == "refuse" and hasattr(first, "summed_grad"):
            raise ConfigError(OPACUS_REFUSAL)
        guarded = id(optimizer) in self._fresh and not self.stray
        if self._gate != "count" and (self._skipped or not guarded) and not self._has_gradients(optimizer):
            return  # As when a checkpoint loader builds the optimizer's state.
        if guarded:
            self.scale.note_step(self._ids)
            if self._skipped:
                self._need_scaler()
                return
            self.scale.repay()
        elif self._gate == "refuse":
            raise ConfigError(
                "This optimizer step would use gradients that did not pass through gradward, so it was "
                "stopped. Run the forward pass through the model that was given to protect(), not its inner "
                "module or a copy; put every loss term in that one backward pass; end accumulation outside "
                "no_sync(); and call protect() again after wrapping the model anew."
            )
        self._admitted = guarded
        self._on_step(optimizer, guarded)

    @eager
    def _after(self, optimizer: Optimizer, *_: object) -> None:
        # An optimizer that calls its parent's step() comes here twice.
        if self._admitted is not None:
            self.steps, self.unused_updates = self.steps + 1, 0
            # Several optimizers may step on one update.
            self._was_mixed = self.mixed or (self._was_mixed and len(self._fresh) < len(self.optimizers))
            self.guarded_steps += self._admitted and not self._was_mixed
            self.mixed = False
            self._on_stepped()
        self._admitted = None
        self._fresh.discard(id(optimizer))

    def _need_scaler(self) -> None:
        if self._gate == "refuse" and self.scale.scaler is None:
            raise QuorumError(
                "The gradients are not finite, and no GradScaler is there to skip this step. No update was "
                "made. Step through scaler.step(optimizer), or look for the cause in the loss."
            )

    def _has_gradients(self, optimizer: Optimizer) -> bool:
        gradients = (p.grad for p in held(optimizer) if id(p) in self._ours and p.grad is not None)
        return any(bool(getattr(gradient, "_local_tensor", gradient).any()) for gradient in gradients)
