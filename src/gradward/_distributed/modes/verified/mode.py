"""DDP's hook, with every owner's work checked."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel

from gradward._base.errors import ConfigError, QuorumError
from gradward._core.aggregation.rows import Layout, Rows
from gradward._core.arrays import Indices
from gradward._core.guard.engine import Engine, Outcome
from gradward._core.guard.measurements import Proof
from gradward._core.guard.summary import Summary
from gradward._distributed.adapters.ddp import Bucket, DDPGuard
from gradward._distributed.job import GAPS as UNVERIFIED_GAPS
from gradward._distributed.job import Job
from gradward._distributed.modes.verified import history
from gradward._distributed.modes.verified.claims import Noise
from gradward._distributed.modes.verified.exchange import VerifiedExchange
from gradward._distributed.modes.verified.lies import LieError
from gradward._distributed.modes.verified.rows import CheckedRows
from gradward._distributed.modes.verified.step import Step
from gradward._distributed.modes.verified.words import CheckedMetadataQueue, OwnUsage

GAPS = (
    "A rank that kills or stalls the job, and anyone on the job's network.",
    "A false distance within the error of the sketches that check it.",
    "A rank that reads the detector's keys, which all ranks share, to hide a lasting bias.",
    *UNVERIFIED_GAPS[1:],
)


class VerifiedGuard(DDPGuard):
    _mode, _usual_gaps, _one_mix = "verified", GAPS, True
    _usage_kind, _mail_kind = OwnUsage, CheckedMetadataQueue
    _exchange: VerifiedExchange
    _usage: OwnUsage
    _step: Step

    def __init__(
        self,
        engine: Engine,
        job: Job,
        exchange: VerifiedExchange,
        model: DistributedDataParallel,
        interval: int | None,
    ) -> None:
        self._sketcher = history.share(engine, exchange.all_gather_bytes(engine.detector.sketcher.key))
        self._noise = Noise(engine.n)
        self._agreed_plan: tuple[str, bool] | None = None
        # An audit needs this rank's row and its inbox as they were, so the update travels beside them.
        self._spares: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._at = 0  # The latest step to have begun.
        super().__init__(engine, job, exchange, model, interval)
        exchange.session.on_lie = self._record

    def summary(self) -> Summary:
        return Summary(super().summary(), audits=self._exchange.session.audits)

    def state_dict(self) -> dict[str, Any]:
        return history.saved(super().state_dict(), self._sketcher, self._engine.shard)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        kept = history.read(state_dict, self._engine)
        super().load_state_dict(state_dict)
        engine = self._engine
        self._sketcher = history.share(engine, kept[0] if kept else [s.key for s in self._sketcher.shards])
        engine.lost_sketches = kept is None
        if kept is not None:
            engine.detector.deviations = kept[1]

    def _join_hook(self, stock: Callable[..., Any], **keywords: Any) -> NoReturn:
        raise ConfigError(
            "verify=True cannot go with Join, whose all-reduces any rank can falsify, and whose last ranks "
            "may all be bad. Give every rank the same number of batches."
        )

    def _share_buffers(self, buffers: Mapping[str, torch.Tensor], voters: Indices) -> list[str]:
        exchange = self._exchange
        return self._sharing.share(exchange.unsettled(buffers), voters, exchange.all_gather_buffers)

    def _rows(self, buckets: list[Bucket], layout: Layout) -> Rows:
        self._at = self._engine.steps
        self._agree_on(layout.plan)
        row, inboxes = [bucket.gradients for bucket in buckets], [bucket.inbox for bucket in buckets]
        whole = Layout(tuple(run for bucket in buckets for run in bucket.layout.runs), layout.whole_width)
        self._usage.row = Rows.of([part[None] for part in row], whole)
        self._step = Step(self._exchange.session, self._noise, self._sketcher, row, inboxes)
        return CheckedRows(**vars(Rows.of(inboxes, layout, self._exchange.total)), checker=self._step)

    def _agree_on(self, plan: str) -> None:
        """DDP broadcasts the order of its buckets. With different orders, honest rows would look bad."""
        if self._agreed_plan != (now := (plan, self._model._has_rebuilt_buckets)):
            plans = self._exchange.all_gather_bytes(plan.encode())
            if odd := [rank for rank, theirs in enumerate(plans) if theirs != plans[0]]:
                raise QuorumError(
                    f"Rank {self._engine.roster.spell(odd)} reports another order of DDP's buckets than the "
                    "first rank, which sent it. Either may have lied, or a rank that passed it on. No "
                    "update was made. Restart the job on other machines."
                )
            self._agreed_plan = now

    def _deliver(self, buckets: list[Bucket], outcome: Outcome) -> None:
        if outcome.skip:
            return super()._deliver(buckets, outcome)
        if not outcome.weights.any():  # Every rank knows this update without being told.
            for bucket in buckets:
                bucket.gradients.zero_()
            return None
        update = outcome.measured.rows.average(outcome.weights) if outcome.update is None else outcome.update
        shares, spares = update.split([bucket.inbox.shape[1] for bucket in buckets]), self._spare(buckets)
        for work in [
            self._exchange.spread(share, *spare) for share, spare in zip(shares, spares, strict=True)
        ]:
            work.wait()
        try:
            self._step.check(update, outcome.scale or 1.0, [arrived for _, arrived in spares])
        except LieError as error:
            self._monitor.note_refusal(error, self._at)
            raise
        # DDP takes the gradients from whatever the hook returns, which saves a copy.
        buckets[:] = (replace(b, gradients=arrived) for b, (_, arrived) in zip(buckets, spares, strict=True))
        return None

    def _spare(self, buckets: list[Bucket]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        wanted = [(bucket.gradients.shape, bucket.gradients.dtype) for bucket in buckets]
        if wanted != [(arrived.shape, arrived.dtype) for _, arrived in self._spares]:
            self._spares = [(torch.empty_like(b.inbox), torch.zeros_like(b.gradients)) for b in buckets]
        return self._spares

    def _record(self, error: LieError) -> None:
        self._noise = Noise(self._engine.n)  # The ranks may have been told different things.
        roster, lie, step = self._engine.roster, error.lie, self._at
        ranks = sorted({*lie.liars, *(rank for pair in lie.pairs for rank in pair)})
        data = {"liars": list(error.workers), "pairs": list(map(list, error.pairs))}
        roster.tell("lie", step, f"At step {step}: {error}", ranks, data)
        proofs = [Proof(rank, step, "lie", f"it lied about {lie.matter}", ()) for rank in lie.liars]
        self._engine.policy(step).name_proven(proofs)
