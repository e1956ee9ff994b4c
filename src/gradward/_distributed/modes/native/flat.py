"""The native path for frameworks that reduce flat buffers, cut without regard to where tensors end.

Those are DeepSpeed, Megatron and the first FSDP. The guard summarises and gates each bucket of whole tensors
just before the framework takes it, and never sees the result.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from gradward._base.errors import ConfigError, GradwardError
from gradward._core import Moments, Spans, StepInputs
from gradward._distributed.exchange import MetadataQueue
from gradward._distributed.job import Job
from gradward._distributed.modes.base import USUAL_GAPS, JobMode
from gradward._distributed.modes.native.gated import LEAK, GatedPasses
from gradward._distributed.reducer import Reducer

Run = tuple[torch.Tensor, Spans]  # Gradients that lie end to end.
Fill = Callable[[float], None]  # Sets all gradients since the optimizer's last step to one value.


class FlatMode(JobMode):
    """An adapter puts `reducing` around each of its framework's reductions, and then calls `finish_pass`."""

    usual_gaps = (
        "The reduction's result, and each rank's weights and buffers, which are not checked.",
        *USUAL_GAPS,
    )
    reduces, path = True, "native"
    reducer: Reducer

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.read_moments: Callable[[], Iterable[Moments]] = list  # The adapter knows where they are.
        self.reducer = Reducer(job, self.guard, self.hooks, MetadataQueue(), lambda: self.read_moments())
        self._passes = GatedPasses(job, self.guard, self.reducer, self.hooks)

    def gaps(self) -> list[str]:
        return [*[LEAK] * (self.engine.settings.action != "watch"), *super().gaps()]

    def vouch(self, state_dict: Mapping[str, Any] | None) -> str:
        raise ConfigError("vouch() needs DDP, where the guard compares whole replicas.")

    def note_gradient(self, position: int) -> None:
        """Called when autograd has computed a gradient."""
        self.hooks.has_unguarded_gradients = True
        self.reducer.look_for_collectives()

    def admit(self, runs: Sequence[Run]) -> None:
        """Weigh a bucket in place. All peers pass the same tensors, in any order."""
        if not runs:
            return
        with torch.no_grad(), self.reducer.liveness.waiting():
            now, self.hooks.has_unguarded_gradients = self._passes.current(), True
            for values, spans in runs:
                now.summary.add(values, spans)
            if now.gate is not None:
                tensors = Spans(tuple(sorted(each for _, spans in runs for each in spans.tensors)), ())
                own = now.summary.line[now.summary.places(tensors)]
                now.receipt.note_sent(own, tensors, factor := now.gate.factor(own, tensors))
                for values, _ in runs:
                    now.summary.kernels.scale(values, factor)

    @contextlib.contextmanager
    def reducing(self, runs: Sequence[Run]) -> Iterator[None]:
        self.admit(runs)
        with self.reducer.liveness.waiting():
            yield

    def abandon_pass(self, fill: Fill) -> None:
        """Before a forward pass: discard a backward pass that ended in an error, and so was never judged."""
        if self._passes.open is not None and self._passes.open.gate is not None:
            fill(0)
        self._passes.open = None

    def finish_pass(self, fill: Fill, always: bool = False) -> None:
        """Judge the pass, if it has reduced anything or `always`."""
        if self._passes.open is None and not always:
            return
        with torch.no_grad():
            try:
                with self.reducer.liveness.waiting():
                    outcome = self._passes.judge(StepInputs(same_step=self.reducer.is_mid_step), None)
            except GradwardError as refusal:
                self.hooks.refusal = refusal
                fill(0)
                raise
            if outcome.leaking is not None:
                fill(0)
            elif outcome.skip and self.engine.settings.action != "watch":
                fill(torch.inf)  # What makes every rank's scaler skip.
