"""What the modes share in which the weights are sharded, and gradients are reduced unit by unit."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gradward._base.errors import ConfigError, GradwardError
from gradward._base.torch_compat import count_gradient_hooks, local_tensor
from gradward._core import Outcome, StepInputs, adam_moments
from gradward._distributed.exchange import MetadataQueue
from gradward._distributed.job import Job
from gradward._distributed.modes.base import USUAL_GAPS, JobMode
from gradward._distributed.reducer import Reducer


@dataclass(frozen=True)
class Shard:
    """This rank's part of one parameter."""

    parameter: Any
    position: int  # Among the job's parameters.
    first: int  # Its first column in the whole gradient.
    length: int
    padded: int

    @property
    def gradient(self) -> torch.Tensor:
        return local_tensor(self.parameter.grad)


class Unit(NamedTuple):
    """One call of the framework's reduce-scatter."""

    shards: Sequence[Shard]
    gradients: torch.Tensor  # This rank's, with a row for each rank's shards.
    result: torch.Tensor  # To be filled with the mean of all ranks' rows for this one,
    row: int  # which is that.
    divisors: tuple[float, float, float]  # What the framework divides by before the call, after, and in all.
    reduce_as_stock: Callable[[], object]


class ShardedMode(JobMode, ABC):
    """An adapter calls `begin_pass`, `reduce_scatter` and `note_result` for each unit, and `finish_pass`."""

    usual_gaps = USUAL_GAPS
    reduces = True
    reducer: Reducer

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.exchange = job.need_exchange()
        self.first_columns: dict[int, int] = {}  # Of this rank's shards, by id. The adapter fills it in.
        moments = functools.partial(adam_moments, self.hooks.optimizers, self.first_columns)
        self.reducer = Reducer(job, self.guard, self.hooks, MetadataQueue(), moments)
        self.shards: list[Shard] = []  # Those that this pass has reduced.
        self.bypassed = False  # Some unit of this pass has gone through another reduce-scatter.

    def vouch(self, state_dict: Mapping[str, Any] | None) -> str:
        raise ConfigError("Under FSDP each weight lives on one rank, so no majority can vouch for it.")

    def begin_pass(self) -> None:
        self.clear()  # Of a pass that ended in an error.
        self.reducer.note_gradients_so_far()

    def reduce_scatter(self, unit: Unit) -> None:
        with self.reducer.liveness.waiting():
            self.take(unit)
        self.shards += unit.shards
        self.hooks.has_unguarded_gradients = True  # Until the pass is judged.

    def note_result(self, result: torch.Tensor) -> None:
        """The latest unit's, once any all-reduce between the replicas of a shard has followed."""

    def finish_pass(self, finish: Callable[[], None], always: bool = False) -> None:
        """Judge the pass, if it has reduced anything or `always`. `finish` is the framework's end of it."""
        try:
            finish()
            if any(count_gradient_hooks(shard.parameter) for shard in self.shards):
                raise ConfigError(
                    "A gradient hook on a sharded parameter would run before the step is judged. Remove it."
                )
            if self.shards or always:
                with torch.no_grad(), self.reducer.liveness.waiting():
                    outcome = self.conclude(StepInputs(same_step=self.reducer.is_accumulating()))
                    if outcome.skip and self.engine.settings.action != "watch":
                        for shard in self.shards:
                            shard.gradient.fill_(torch.inf)  # What makes every rank's scaler skip.
        except GradwardError as refusal:
            self.hooks.refusal = refusal
            self.zero_gradients()
            raise
        finally:
            self.hooks.has_unguarded_gradients |= self.bypassed
            self.clear()

    def zero_gradients(self) -> None:
        for shard in self.shards:
            if shard.parameter.grad is not None:
                shard.gradient.zero_()

    def clear(self) -> None:
        self.shards, self.bypassed = [], False

    @abstractmethod
    def take(self, unit: Unit) -> None:
        """Fill the unit's result."""

    @abstractmethod
    def conclude(self, inputs: StepInputs) -> Outcome:
        """Judge the units taken, and leave the update in the sharded gradients."""
