"""Hooks on gradients and on the optimizer, which see to it that no step bypasses the guard."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar, cast

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradward._base.errors import ConfigError, GradwardError, QuorumError
from gradward._base.torch_compat import local_tensor
from gradward._core import OPACUS_REFUSAL
from gradward._distributed.loss_scale import LossScale

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Keeps torch.compile out of a hook, which talks to other ranks and decides in NumPy."""
    return cast(Function, torch.compiler.disable(function))


def weakly(method: Callable[[int], None], position: int) -> Callable[[torch.Tensor], None]:
    """A gradient hook that does not keep its owner alive.

    The collector cannot see a tensor's hooks, so a cycle through one would hold the model for ever.
    """
    reference = weakref.WeakMethod(method)

    @eager
    def hook(_: torch.Tensor) -> None:
        if (alive := reference()) is not None:
            alive(position)

    return hook


OnBypass = Literal["refuse", "report", "count"]  # What becomes of a step that bypassed the guard.


def innermost(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate, Lightning and the like."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    return optimizer


def is_zero_redundancy(optimizer: object) -> bool:
    return type(innermost(optimizer)).__name__ == "ZeroRedundancyOptimizer"


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class OuterOptimizer(Optimizer):
    """Stands for DeepSpeed's or Megatron's optimizer, which takes no step hooks.

    The `inner` ones of torch hold copies of the `parameters`, and may step many times in one of its steps.
    """

    def __init__(self, outer: Any, inner: Sequence[Optimizer], parameters: Iterable[torch.Tensor]) -> None:
        super().__init__([{"params": list(parameters)}], {})
        self._outer, self._inner, self._stock = outer, inner, outer.step

    def take_over(self) -> None:
        self._outer.step = self.step

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        groups = (group for each in self._inner for group in each.param_groups)
        self.param_groups[0]["lr"] = next(groups, {}).get("lr")
        return self._stock(*arguments, **keywords)


class OptimizerStepHooks:
    """Counts the optimizer's steps, and stops one whose gradients did not come through the guard."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        parameters: Iterable[torch.Tensor],
        scaler: torch.amp.GradScaler | None,
        on_bypass: OnBypass,
    ) -> None:
        self.owner: object = None  # The optimizer holds these hooks, and through this keeps the guard alive.
        self.optimizers: list[Optimizer] = []
        self.scale = LossScale(scaler)
        # Called around each step that has gradients. The first is told whether they came through the guard.
        self.before_step: Callable[[Optimizer, bool], None] = lambda *_: None
        self.after_step: Callable[[], None] = lambda: None
        self.steps = self.guarded_steps = 0
        self.unused_updates = 0  # Since the last step.
        self.has_unguarded_gradients = False  # Gradients have been added to since the guard last saw them.
        self.mixed = False  # A backward pass since the last step has carried one rank's loss to the others.
        self._was_mixed = False
        self.refusal: GradwardError | None = None
        self._ours = set(map(id, parameters))
        self._on_bypass = on_bypass
        self._fresh: set[int] = set()  # The optimizers that have yet to step on the last update.
        self._skipped = False
        self._admitted: bool | None = None  # Whether the step under way is guarded. None: it does not count.
        self._handles: list[RemovableHandle] = []
        self.attach(optimizers)

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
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
        self.has_unguarded_gradients, self.refusal, self._skipped = False, None, skipped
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
        first = next((each for each in parameters_of(optimizer) if each.requires_grad), None)
        if self._on_bypass == "refuse" and hasattr(first, "summed_grad"):
            raise ConfigError(OPACUS_REFUSAL)
        guarded = id(optimizer) in self._fresh and not self.has_unguarded_gradients
        if (
            self._on_bypass != "count"
            and (self._skipped or not guarded)
            and not self._has_gradients(optimizer)
        ):
            return  # As when a checkpoint loader builds the optimizer's state.
        if guarded:
            self.scale.note_step(self._ids)
            if self._skipped:
                self._need_scaler()
                return
            self.scale.repay()
        elif self._on_bypass == "refuse":
            raise ConfigError(
                "This optimizer step would use gradients that did not pass through gradward, so it was "
                "stopped. Run the forward pass through the model that was given to protect(), not its inner "
                "module or a copy; put every loss term in that one backward pass; end accumulation outside "
                "no_sync(); and call protect() again after wrapping the model anew."
            )
        self._admitted = guarded
        self.before_step(optimizer, guarded)

    @eager
    def _after(self, optimizer: Optimizer, *_: object) -> None:
        # An optimizer that calls its parent's step() comes here twice.
        if self._admitted is not None:
            self.steps, self.unused_updates = self.steps + 1, 0
            # Several optimizers may step on one update.
            self._was_mixed = self.mixed or (self._was_mixed and len(self._fresh) < len(self.optimizers))
            self.guarded_steps += self._admitted and not self._was_mixed
            self.mixed = False
            self._admitted = None
            self.after_step()
        self._fresh.discard(id(optimizer))

    def _need_scaler(self) -> None:
        if self._on_bypass == "refuse" and self.scale.value is None:
            raise QuorumError(
                "The gradients are not finite, and no GradScaler is there to skip this step. No update was "
                "made. Step through scaler.step(optimizer), or look for the cause in the loss."
            )

    def _has_gradients(self, optimizer: Optimizer) -> bool:
        if isinstance(optimizer, OuterOptimizer):  # Its framework keeps them out of sight.
            return True
        gradients = (p.grad for p in parameters_of(optimizer) if id(p) in self._ours and p.grad is not None)
        return any(bool(local_tensor(gradient).any()) for gradient in gradients)
