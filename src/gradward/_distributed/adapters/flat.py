"""What the adapters for DeepSpeed, Megatron and the first FSDP share."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from packaging.version import Version
from torch import nn
from torch.optim import Optimizer

from gradward._base.errors import ConfigError
from gradward._base.text import listed
from gradward._base.torch_compat import backward_pass_id
from gradward._core import Moments, Spans
from gradward._distributed.adapters.base import Adapter
from gradward._distributed.hooks import OuterOptimizer, eager, weakly
from gradward._distributed.modes.base import JobMode
from gradward._distributed.modes.native.flat import FlatMode, Run


class Fragment(NamedTuple):
    """A stretch of one of the model's tensors, and where an optimizer of this rank updates it."""

    tensor: object  # As in `FlatAdapter.tensors`.
    offset: int
    optimizer: Optimizer
    master: torch.Tensor
    part: slice


class FlatAdapter(Adapter, ABC):
    """Numbers the model's tensors, and tells the mode of new gradients and of the optimizer's state."""

    name: str  # Of the framework, for messages.
    _mode: FlatMode
    _outer: OuterOptimizer | None = None  # If the framework's optimizer is none of torch's.
    _frozen: Mapping[str, nn.Parameter] = {}  # When protect() was called.

    def features(self) -> dict[str, str]:
        return {**super().features(), **dict.fromkeys(("mesh", "flat"), self.name)}

    def attach(self, mode: JobMode) -> None:
        if self._outer is not None:
            self._outer.take_over()
        if not isinstance(mode, FlatMode):
            return
        self._mode, replica, tensors = mode, mode.job.replica, list(map(id, self.tensors()))
        first, before = (replica.first_column, replica.first_tensor) if replica else (0, 0)
        self.positions = dict(zip(tensors, itertools.count(before)))
        starts = itertools.accumulate(mode.job.model.sizes.values(), initial=first)
        columns = dict(zip(tensors, starts, strict=False))
        places = [
            (columns[id(each.tensor)] + each.offset, each.optimizer, each.master, each.part)
            for each in self.fragments()
            if id(each.tensor) in columns and each.part.stop > each.part.start
        ]
        mode.read_moments = lambda: filter(None, itertools.starmap(Moments.within, places))
        for position, parameter in enumerate(mode.job.model.parameters.values()):
            if parameter.requires_grad:
                parameter.register_hook(weakly(mode.note_gradient, position))
        self.hook()

    def tensors(self) -> Iterable[object]:
        """Something for each of `ModelFacts.sizes`, by whose id its position is kept."""
        return self.facts().parameters.values()

    @abstractmethod
    def fragments(self) -> Iterable[Fragment]:
        """Those that this rank's optimizer updates."""

    @abstractmethod
    def hook(self) -> None:
        """Route the framework's reductions, and the end of its backward pass, to the mode."""

    @abstractmethod
    def fill(self, value: float) -> None:
        """Set all gradients since the optimizer's last step to 0, or to infinity so that it skips."""

    def watch_forward(self, module: nn.Module) -> None:
        ours = self._mode.job.model.parameters
        self._frozen = {
            name: each for name, each in module.named_parameters() if not (name in ours or each.requires_grad)
        }

        @eager
        def note(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if torch.is_grad_enabled() and any(each.requires_grad for each in self._frozen.values()):
                raise self._thawed_error()
            if backward_pass_id() < 0:  # Otherwise a checkpoint recomputes the model, and the pass goes on.
                self._mode.abandon_pass(self.fill)
            self._mode.reducer.batches.note_inputs(arguments, keywords)

        module.register_forward_pre_hook(note, with_kwargs=True)

    def run_of(self, flat: torch.Tensor, starts: Sequence[tuple[object, int]]) -> Run:
        """`starts` has each tensor with its place in `flat`, in order. The padding after it is zeros."""
        edges = [*(start for _, start in starts), len(flat)]
        lengths = tuple(stop - start for start, stop in itertools.pairwise(edges))
        return flat[edges[0] :], Spans(tuple(self._position(each) for each, _ in starts), lengths)

    def runs_of(self, gradients: Iterable[tuple[object, torch.Tensor]]) -> list[Run]:
        """Separate gradients, joined where they lie end to end in one buffer."""
        groups: list[list[tuple[object, torch.Tensor]]] = []
        for tensor, gradient in sorted(gradients, key=lambda pair: pair[1].data_ptr()):
            if not groups or not _follows(groups[-1][-1][1], gradient):
                groups.append([])
            groups[-1].append((tensor, gradient))
        runs = []
        for group in groups:
            lengths = tuple(gradient.numel() for _, gradient in group)
            spans = Spans(tuple(self._position(tensor) for tensor, _ in group), lengths)
            runs.append((group[0][1].detach().as_strided((sum(lengths),), (1,)), spans))
        return runs

    def _position(self, tensor: object) -> int:
        if id(tensor) not in self.positions:  # A model can turn gradients on within its forward pass.
            raise self._thawed_error()
        return self.positions[id(tensor)]

    def _thawed_error(self) -> ConfigError:
        thawed = [repr(name) for name, each in self._frozen.items() if each.requires_grad]
        return ConfigError(
            f"The guard cannot cover {listed(thawed, 3) or 'a parameter'}, frozen when protect() was called. "
            f"Under {self.name}, unfreeze before that call all that is ever to be trained."
        )


def _follows(first: torch.Tensor, second: torch.Tensor) -> bool:
    adjacent = first.data_ptr() + first.nbytes == second.data_ptr() and first.dtype == second.dtype
    return adjacent and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def wrap(owner: object, name: str, function: Callable[..., Any], *given: Any) -> None:
    """Send calls of one object's method to `function`, which gets that method and then `given` first."""
    setattr(owner, name, functools.partial(eager(function), getattr(owner, name), *given))


def version_problems(name: str, version: str, tested: Sequence[str]) -> Iterator[str]:
    """Their reductions are private, and change from one release to the next."""
    if ".".join(map(str, Version(version).release[:2])) not in tested:
        yield f"{name} {version} is not covered. Install {' or '.join(tested)}, or upgrade gradward."
