"""Fixes the random numbers of a forward pass, so that dropout can be repeated and no worker can choose it.

A worker that reported its own generator's state could try states until the masks suited it, or write one:
the CPU's has 19,937 free bits. So the seed is a public function of the job, the worker and the step.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


def seed_of(*parts: int | str) -> int:
    """A 63-bit seed that is the same on every machine."""
    return int.from_bytes(hashlib.sha256(f"gradward dice 1 {parts!r}".encode()).digest()[:8], "little") >> 1


class GeneratorStates:
    """The present state of torch's own generators, on the CPU and on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module: Any = None if device.type == "cpu" else torch.get_device_module(device)
        self._states = torch.get_rng_state(), self._module and self._module.get_rng_state(device)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._module is not None:
            state = torch.Generator(self._device).manual_seed(seed).get_state()
            self._module.set_rng_state(state, self._device)

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        if self._module is not None:
            self._module.set_rng_state(self._states[1], self._device)


class ForwardSeeder:
    """Seeds each forward pass of a step, and leaves the script's own generators as they were."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seed = device, 0
        self._held: GeneratorStates | None = None
        self.passes = 0

    def start(self, seed: int) -> None:
        self._seed, self.passes = seed, 0

    @staticmethod
    def counts(module: nn.Module) -> bool:
        """Whether a pass through `module` is one of training, and so part of the step."""
        return torch.is_grad_enabled() and any(each.training for each in module.modules())

    def enter(self) -> None:
        self._held = self._held or GeneratorStates(self._device)  # The last pass may have ended in an error.
        self._held.seed(seed_of(self._seed, self.passes))

    def leave(self, finished: bool = True) -> None:
        """A pass that has raised does not count, so a worker that tries again still matches its replay."""
        held, self._held = self._held, None
        if held is not None:
            held.restore()
            self.passes += finished

    def attach(self, module: nn.Module, before: Callable[[], None] | None = None) -> list[RemovableHandle]:
        def enter() -> None:
            if self.counts(module):
                if before is not None:
                    before()
                self.enter()

        return [
            module.register_forward_pre_hook(_Hook(enter), prepend=True),
            module.register_forward_hook(_Hook(self.leave)),
            module.register_forward_hook(_Hook(lambda: self.leave(finished=False)), always_call=True),
        ]


class _Hook:
    """A module hook that does nothing in a copy of the model."""

    def __init__(self, action: Callable[[], None] | None) -> None:
        self._action = action and torch.compiler.disable(action)

    def __call__(self, *_: object) -> None:
        if self._action is not None:
            self._action()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (None,)
