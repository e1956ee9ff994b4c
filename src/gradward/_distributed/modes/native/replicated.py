"""The native path for whole replicas.

Each bucket is summarised, and then goes into the framework's own all-reduce at once, with the weight that
this rank is expected to get. If the judgement gives any rank another weight, or the reduction fails its
check, the buckets are filled anew from the local gradients and reduced again. So nothing of a gradient that
is left out remains.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradward._core import Floats, Outcome, OwnSummary, Spans, gather_checked
from gradward._distributed.job import Job
from gradward._distributed.modes.native.base import share_key, stepping
from gradward._distributed.modes.native.receipts import Receipt, report_fault
from gradward._distributed.modes.replicated import ReplicatedMode, bucket_view


@dataclass
class _Bucket:
    """One of the framework's buckets, and where its values can be had again."""

    gradients: torch.Tensor
    parameters: Sequence[torch.Tensor]
    spans: Spans
    copy: torch.Tensor | None  # If `.grad` is a view of the bucket. Otherwise that still has them.
    work: Any = None  # Its latest all-reduce.

    def parts(self) -> list[torch.Tensor]:
        return list(self.gradients.split(self.spans.lengths))

    def refill(self) -> None:
        if self.copy is not None:
            self.gradients.copy_(self.copy)
            return
        for part, parameter in zip(self.parts(), self.parameters, strict=True):
            if parameter.grad is None:
                part.zero_()
            else:
                bucket_view(part, parameter).copy_(parameter.grad)


class _Forecast:
    """The factors that the ranks' next gradients are expected to get. It is the same on every rank."""

    def __init__(self, n: int) -> None:
        self._usual = self._last = np.full(n, 1 / n)
        # None while they change at every step. It is then cheaper to reduce once, after the judgement.
        self.factors: Floats | None = self._usual

    def learn(self, factors: Floats) -> None:
        if np.array_equal(factors, self._last):
            self._usual = factors
        steady = np.array_equal(factors, self._usual) or np.array_equal(self._last, self._usual)
        self.factors, self._last = self._usual if steady else None, factors


class NativeReplicatedMode(ReplicatedMode):
    """Leaves the reduction to the framework. A step on which nobody is weighted down has its very bits."""

    path = "native"
    _summary: OwnSummary

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        with self.reducer.liveness.waiting():
            share_key(self.engine, self.exchange)
        self._parameters = list(job.model.parameters.values())
        self._positions = {id(parameter): at for at, parameter in enumerate(self._parameters)}
        self._forecast = _Forecast(self.engine.n)
        self._buckets: list[_Bucket] = []
        self._copies: dict[int, torch.Tensor] = {}  # Fresh memory of this size is slow.
        self._addresses: dict[int, int] = {}  # Where this pass has left each gradient, under bucket views.

    def note_gradient(self, position: int) -> None:
        super().note_gradient(position)
        if self.job.model.bucket_views and (gradient := self._parameters[position].grad) is not None:
            self._addresses[position] = gradient.data_ptr()

    def submit(self, index: int, gradients: torch.Tensor, parameters: Sequence[torch.Tensor]) -> None:
        if index == 0:
            self._buckets, self._summary = [], self.engine.own_summary(self.exchange.device)
        positions = tuple(self._positions[id(parameter)] for parameter in parameters)
        spans = Spans(positions, tuple(parameter.numel() for parameter in parameters))
        self._summary.add(gradients, spans)
        self._buckets.append(bucket := _Bucket(gradients, parameters, spans, self._copy(index, gradients)))
        if (factors := self._forecast.factors) is not None:
            self._start(bucket, factors[self.job.rank])

    def reduce(self, *, regrouped: bool = True, divides_by_all: bool = True) -> list[torch.Tensor]:
        engine, buckets, expected = self.engine, self._buckets, self._forecast.factors
        results, named = [bucket.gradients for bucket in buckets], len(engine.roster.verdicts)
        try:
            with self.reducing(results) as inputs:
                receipt = Receipt(self._summary) if expected is None else self._finish(expected)
                extra = torch.cat(
                    [self.replicas.sum_if_due(inputs.same_step)[None].view(torch.float64), receipt.line()]
                )
                with stepping(
                    self.reducer, self.exchange, engine.width or 0, self._summary, extra, inputs
                ) as step:
                    outcome, table = engine.decide(step), step.measured.extra
                    assert table is not None
                    if not outcome.skip or engine.settings.action == "watch":
                        self._deliver(self._factors(outcome, divides_by_all), expected, receipt, table[:, 1:])
                    else:
                        for result in results:
                            result.fill_(torch.inf)  # What makes every rank's scaler skip.
                self.replicas.after_step(
                    outcome, len(engine.roster.verdicts) > named, table[:, 0].view(np.int64)
                )
                if self.guard.monitor.wants_update(engine, outcome):
                    shares = [result.tensor_split(engine.n)[self.job.rank] for result in results]
                    self.guard.monitor.note_update(shares, outcome)
        finally:
            self._buckets, self._addresses = [], {}
            self._copies = {at: copy for at, copy in self._copies.items() if at < len(buckets)}
        return results

    def _factors(self, outcome: Outcome, divides_by_all: bool) -> Floats:
        """What each rank is to multiply its gradient by."""
        present = int(outcome.present.sum())
        pulls = 1.0 * outcome.present if self.engine.settings.action == "watch" else outcome.pulls
        total = present if self.engine.settings.action == "watch" else outcome.weights.sum()
        return pulls * (present / (total or 1)) / (self.engine.n if divides_by_all else present)

    def _deliver(self, factors: Floats, expected: Floats | None, receipt: Receipt, table: Floats) -> None:
        """Leave the sum with these factors in the buckets. `table` has the receipts for those `expected`."""
        engine, failures = self.engine, 0
        self._forecast.learn(factors)
        again = expected is None or not np.array_equal(factors, expected)
        while True:
            if again:
                for bucket in self._buckets:
                    if bucket.work is not None and not self.replicas.attendance.absent:
                        bucket.refill()
                    self._start(bucket, factors[self.job.rank])
                receipt = self._finish(factors)
                table = gather_checked(receipt.line(), self.exchange.all_gather)
            if (ranks := receipt.read(table).wrong_results(engine.width or 0)) is None:
                return
            again, failures = True, failures + 1
            report_fault(engine, engine.steps, ranks, failures, "It is reduced again.")
            if engine.settings.action == "watch":
                return

    def _copy(self, index: int, gradients: torch.Tensor) -> torch.Tensor | None:
        if not self.job.model.bucket_views:
            return None
        kept = self._copies.get(index)
        if kept is None or (kept.shape, kept.dtype) != (gradients.shape, gradients.dtype):
            self._copies = {at: copy for at, copy in self._copies.items() if at < index}
            del kept
            kept = self._copies[index] = torch.empty_like(gradients)
        return kept.copy_(gradients)

    def _start(self, bucket: _Bucket, factor: float) -> None:
        """DDP multiplies a gradient as it copies it in, but divides one that is in its bucket already."""
        divisor, model = round(1 / factor) if factor > 1e-9 else 0, self.job.model
        differs = divisor.bit_count() > 1 and factor == 1 / divisor
        if not factor:
            bucket.gradients.zero_()
        elif differs and model.divides_buckets:
            bucket.gradients.div_(divisor)
        elif differs and model.bucket_views:
            for part, position in zip(bucket.parts(), bucket.spans.tensors, strict=True):
                if self._addresses.get(position, part.data_ptr()) == part.data_ptr():
                    part.div_(divisor)
                else:
                    part.mul_(factor)
        else:
            bucket.gradients.mul_(factor)
        bucket.work = self.exchange.all_reduce(bucket.gradients)

    def _finish(self, factors: Floats) -> Receipt:
        receipt = Receipt(self._summary)
        receipt.note_sent(self._summary.line, None, factors[self.job.rank])
        for bucket in self._buckets:
            bucket.work.wait()
            receipt.note_received(bucket.gradients, bucket.spans)
        return receipt
