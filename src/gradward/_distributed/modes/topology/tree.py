"""A DDP job whose gradients go through a tree of groups."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradward._base.errors import GradwardError
from gradward._base.events import Verdict, Worker
from gradward._base.options import whole_number
from gradward._core.aggregation.rows import Layout, Rows
from gradward._core.guard import state, statistics
from gradward._core.guard.engine import Engine, Outcome
from gradward._core.guard.monitor import Monitor
from gradward._core.guard.summary import Summary
from gradward._distributed.adapters.ddp import Bucket, DDPGuard
from gradward._distributed.eager import eager
from gradward._distributed.exchange import Exchange
from gradward._distributed.job import GAPS as FLAT_GAPS
from gradward._distributed.job import Job
from gradward._distributed.modes.topology import tree_state
from gradward._distributed.modes.topology.group_aggregator import FARNESS, SUSPECT
from gradward._distributed.modes.topology.relay import Relay
from gradward._distributed.modes.topology.summaries import TopologySummary
from gradward._distributed.modes.topology.tree_aggregator import TreeAggregator

GAPS = (*FLAT_GAPS, "Weights, buffers and losses go by a majority of all ranks, not of the groups.")
_LONGEST = 1e300


class TreeMonitor(Monitor):
    """The job's own rows are only lengths, so the rest of a step's record comes from the groups."""

    def _step_data(self, engine: Engine, outcome: Outcome) -> dict[str, Any]:
        data = super()._step_data(engine, outcome)
        for key in "norm", "spread":
            data.pop(key, None)
        if isinstance(engine, TreeAggregator) and not outcome.skip:
            suspects = engine.roster.names(np.flatnonzero(engine.marks[:, SUSPECT] * ~engine.named))
            data["suspect"] = tuple(dict.fromkeys([*data["suspect"], *suspects]))
            data["distance"] = statistics._percent(engine.marks[:, FARNESS])
        if outcome.update is not None:
            data["norm"] = statistics.short(float(_length(outcome.update)) / (outcome.scale or 1.0))
        return data


class TreeGuard(DDPGuard):
    """`named` has ranks, and under labels such as `host b` the groups in which no rank can be singled out."""

    _engine: TreeAggregator
    _usual_gaps = GAPS

    def __init__(
        self,
        engine: TreeAggregator,
        job: Job,
        exchange: Exchange,
        model: DistributedDataParallel,
        interval: int | None,
        report: dict[str, Any],
    ) -> None:
        self._report = report
        self._sizes = [parameter.numel() for parameter in job.parameters.values()]
        width, starts = sum(self._sizes), np.cumsum([0, *self._sizes[:-1]]).tolist()
        runs = tuple((start, 1) for start, size in zip(starts, self._sizes, strict=True) if size)
        self._lengths_layout = Layout(runs, width)
        engine.carrier = self._relay = Relay(exchange, engine.root, job.handshake.token, width)
        super().__init__(engine, job, exchange, model, interval)

    @property
    def named(self) -> dict[Worker, Verdict]:
        return super().named | {verdict.worker: verdict for verdict in self._engine.groups_named.values()}

    def summary(self) -> Summary:
        left = min(self._engine.tolerance_left(), self._report["tolerance"])
        summary = TopologySummary(
            super().summary() | self._report, named=list(self.named), tolerance_left=left
        )
        if not self._report["tolerance"] and self._engine.settings.rule.name != "mean":
            summary["protected_steps"] = 0
        return summary

    def pardon(self, worker: Worker) -> None:
        for members, verdict in self._engine.groups_named.items():
            if verdict.worker == worker:
                return self._engine.pardon_group(members)
        return super().pardon(worker)

    def last_clean_checkpoint(self, *, margin: int = 0) -> Path | None:
        verdicts = [*self.named.values(), *(verdict for verdict, _ in self._engine.roster.away.values())]
        return self._monitor.checkpoint_history.last_clean(verdicts, whole_number("margin", margin, least=0))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "tree": tree_state.save(self._engine)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        trial: Any = state.restored(self._engine, state_dict)[0]
        tree_state.restore(trial, state_dict)  # On a copy, since a refused state must change nothing.
        self._engine.councils, self._engine.groups_named = trial.councils, trial.groups_named
        super().load_state_dict(state_dict)

    @eager
    def _receive(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """Hold the buckets until the last, since the groups deal out the columns of the whole row."""
        gradients = bucket.buffer()
        if bucket.index() == 0:
            self._buckets = []
        devices = [] if gradients.device.type == "cpu" else [gradients.device]
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)  # type: ignore[arg-type]
        arrived: torch.futures.Future[None] = torch.futures.Future()
        arrived.set_result(None)
        layout = self._columns.of_bucket(bucket.parameters())
        self._buckets.append(Bucket(gradients, layout, gradients.new_empty((0, 0)), arrived, future))
        if bucket.is_last():
            buckets, self._buckets = self._buckets, []
            try:
                with torch.no_grad(), self._liveness.waiting():
                    self._deliver(buckets, self._reduce(buckets))
            except GradwardError as refusal:
                self._refuse(buckets, refusal)
            self._relay.row = gradients.new_empty(0)
            for done in buckets:
                done.future.set_result(done.gradients)
        return future

    def _rows(self, buckets: list[Bucket], layout: Layout) -> Rows:
        """The job as a whole sees only how long each rank's gradient is, parameter by parameter."""
        dtype = functools.reduce(torch.promote_types, (bucket.gradients.dtype for bucket in buckets))
        row = self._relay.row = buckets[0].gradients.new_empty(self._columns.width, dtype=dtype)
        for bucket in buckets:
            bucket.layout.put(bucket.gradients, row)
        lengths = torch.stack([_length(part) for part in row.split(self._sizes) if len(part)])
        block = lengths.new_zeros((self._exchange.size, len(lengths)))
        block[self._exchange.rank] = lengths
        return Rows.of([block], self._lengths_layout, self._exchange.total)

    def _judge(self, rows: Rows, absent: bool = False, sketched: bool = False) -> Outcome:
        return super()._judge(rows, absent, sketched=True)

    def _deliver(self, buckets: list[Bucket], outcome: Outcome) -> None:
        if outcome.update is None:
            return super()._deliver(buckets, outcome)
        present, n = int(outcome.present.sum()), self._engine.n
        for bucket in buckets:
            bucket.gradients.copy_(bucket.layout.take(outcome.update))
            if present < n and self._model._divide_by_initial_world_size:
                bucket.gradients.mul_(present / n)
        return None


def _length(values: torch.Tensor) -> torch.Tensor:
    """Finite exactly when all the values are: one that is merely huge is no proof."""
    length: torch.Tensor = torch.linalg.vector_norm(values, dtype=torch.float64)
    if values.dtype == torch.float64:
        return torch.where(values.isfinite().all(), length.clamp(max=_LONGEST), torch.nan)
    return length
