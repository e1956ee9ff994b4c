"""What the modes share in which every rank holds a whole replica, and all take each step together."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gradward._base.errors import GradwardError
from gradward._core import Engine, StepInputs, adam_moments, first_columns
from gradward._distributed.exchange import MetadataQueue
from gradward._distributed.job import Job
from gradward._distributed.modes.base import USUAL_GAPS, JobMode
from gradward._distributed.reducer import Reducer
from gradward._distributed.replicas.buffers import Buffers
from gradward._distributed.replicas.sync import ReplicaSync


def bucket_view(part: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """A parameter's `part` of a bucket, in its shape. DDP keeps the order of memory that has no gaps."""
    if parameter.stride() == torch.empty_like(parameter, device="meta").stride():
        return part.as_strided(parameter.shape, parameter.stride())
    return part.view(parameter.shape)


class ReplicatedMode(JobMode, ABC):
    """An adapter calls `submit` for each bucket of a backward pass, and then `reduce`."""

    usual_gaps: tuple[str, ...] = USUAL_GAPS
    reduces = True
    reducer: Reducer

    def __init__(
        self,
        job: Job,
        engine: Engine | None = None,
        *,
        topology: str | None = None,
        metadata: MetadataQueue | None = None,
        buffers: Buffers | None = None,
    ) -> None:
        """The parts that are given take the place of the usual ones."""
        super().__init__(job, engine, topology)
        self.exchange, model, settings = job.need_exchange(), job.model, self.engine.settings
        moments = functools.partial(
            adam_moments, self.hooks.optimizers, first_columns(model.parameters.values())
        )
        self.reducer = Reducer(job, self.guard, self.hooks, metadata or MetadataQueue(), moments)
        if buffers is None and self.engine.n >= 3 and settings.rule.name != "mean":
            buffers = Buffers(self.exchange)
        buffers = None if settings.action == "watch" else buffers
        self.replicas = ReplicaSync(job, self.guard, self.hooks, self.reducer.liveness, buffers)

    def gaps(self) -> list[str]:
        return [*self.replicas.gaps(), *super().gaps()]

    def vouch(self, state_dict: Mapping[str, Any] | None) -> str:
        return self.replicas.vouch(state_dict)

    def before_sync(self) -> None:
        """Called when the model is called, before the framework shares its buffers."""

    def before_forward(self) -> None:
        """Called after that, just before the forward pass."""
        if torch.is_grad_enabled():
            self.reducer.note_gradients_so_far()

    def after_forward(self) -> None:
        """Called once the forward pass has returned."""

    def note_gradient(self, position: int) -> None:
        """Called when autograd has added to the gradient of the parameter at that position."""
        self.hooks.has_unguarded_gradients = True
        self.reducer.batches.reached.add(position)
        self.replicas.weights.reached.add(position)
        self.reducer.look_for_collectives()

    @abstractmethod
    def submit(self, index: int, gradients: torch.Tensor, parameters: Sequence[torch.Tensor]) -> None:
        """Take a backward pass's next bucket."""

    @abstractmethod
    def reduce(self, *, regrouped: bool = True, divides_by_all: bool = True) -> list[torch.Tensor]:
        """The update for each bucket. If the step is refused, the buckets are zeroed and the error raised.

        `regrouped` says whether the framework has settled the order of its buckets, and `divides_by_all`
        whether ranks that have run out of data count in the mean.
        """

    @contextlib.contextmanager
    def reducing(self, buckets: Sequence[torch.Tensor]) -> Iterator[StepInputs]:
        """Around the work of `reduce`."""
        absent = self.replicas.attendance.absent
        try:
            with torch.no_grad(), self.reducer.liveness.waiting():
                yield StepInputs(absent=absent, same_step=not absent and self.reducer.is_accumulating())
        except GradwardError as refusal:
            for bucket in buckets:
                bucket.zero_()
            self.hooks.refusal = refusal
            raise
