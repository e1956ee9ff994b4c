"""Verified mode: every rank's share of the aggregation is checked before the update is applied."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from gradward._base.errors import QuorumError
from gradward._core import Layout, Outcome, Proof, Rows, Summary
from gradward._distributed.job import Job
from gradward._distributed.modes.base import OWN_COLLECTIVES
from gradward._distributed.modes.plain import BackwardPass, Bucket, PlainMode
from gradward._distributed.modes.verified.claims import SketchNoise
from gradward._distributed.modes.verified.exchange import (
    CheckedMetadataQueue,
    VerifiedBuffers,
    VerifiedExchange,
)
from gradward._distributed.modes.verified.session import LieError
from gradward._distributed.modes.verified.step import CheckedRows, StepVerifier
from gradward._distributed.modes.verified.summaries import SelfSummariser, read_keys, with_keys


class VerifiedMode(PlainMode):
    """Withstands ranks that lie about their share of the aggregation: a lie is caught, and stops the step."""

    name = "verified"
    usual_gaps = (
        "A rank that kills or stalls the job, and anyone on the job's network.",
        "A false distance within the error of the sketches that check it.",
        "A rank that reads the detector's keys, which all ranks share, to hide a lasting bias.",
        "A rank that misreports its own batches, or the sizes of its own tensors.",
        "A rank that misreports the weights that Adam moves fastest, and so frames one with data of its own.",
        OWN_COLLECTIVES,
    )
    _verifier: StepVerifier

    def __init__(self, job: Job) -> None:
        exchange = VerifiedExchange(job.need_exchange(), job.handshake)
        self.session = exchange.session
        super().__init__(
            replace(job, exchange=exchange),
            metadata=CheckedMetadataQueue(),
            buffers=VerifiedBuffers(exchange),
        )
        engine = self.engine
        self._share_keys(exchange.all_gather_bytes(engine.summariser.sketcher.key))
        self._noise = SketchNoise(engine.n)
        self._agreed_plan: tuple[str, bool] | None = None
        # An audit needs this rank's gradient and its inbox as they were, so the update travels beside them.
        self._spares: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._step_number = 0  # The latest step to have begun.
        self.session.on_lie = self._record_lie

    def summary(self) -> Summary:
        return Summary(super().summary(), audits=self.session.audits)

    def state_dict(self) -> dict[str, Any]:
        return with_keys(super().state_dict(), self._summariser)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        keys = read_keys(state_dict, self.engine)
        super().load_state_dict(state_dict)
        self._share_keys(keys or [each.key for each in self._summariser.sketchers])
        self.engine.lost_sketches = keys is None

    def measure(self, backward: BackwardPass) -> Rows:
        buckets, rows, self._step_number = backward.buckets, super().measure(backward), self.engine.steps
        self._agree_on(rows.layout.plan, backward.regrouped)
        mine, inboxes = [bucket.gradients for bucket in buckets], [bucket.inbox for bucket in buckets]
        whole = Layout(tuple(run for bucket in buckets for run in bucket.layout.runs), self.columns.width)
        self._summariser.gradient = Rows.of([part[None] for part in mine], whole)
        self._verifier = StepVerifier(self.session, self._noise, self._summariser, mine, inboxes)
        return CheckedRows(**vars(rows), verifier=self._verifier)

    def deliver(self, backward: BackwardPass, outcome: Outcome) -> list[torch.Tensor]:
        buckets = backward.buckets
        if outcome.skip:
            return super().deliver(backward, outcome)
        if not outcome.weights.any():  # Every rank knows this update without being told.
            return [bucket.gradients.zero_() for bucket in buckets]
        update, spares = outcome.vector(), self._spare(buckets)
        shares = update.split([bucket.inbox.shape[1] for bucket in buckets])
        for work in [
            self.exchange.spread(share, *spare) for share, spare in zip(shares, spares, strict=True)
        ]:
            work.wait()
        results = [arrived for _, arrived in spares]
        try:
            self._verifier.check_update(update, outcome.scale or 1.0, results)
        except LieError as error:
            self.guard.monitor.note_refusal(error, self._step_number)
            raise
        return results

    def _share_keys(self, keys: Sequence[bytes]) -> None:
        self._summariser = self.engine.summariser = SelfSummariser(keys, self.engine.shard)

    def _agree_on(self, plan: str, regrouped: bool) -> None:
        """DDP broadcasts the order of its buckets. With different orders, honest ranks would look bad."""
        if self._agreed_plan != (now := (plan, regrouped)):
            plans = self.exchange.all_gather_bytes(plan.encode())
            if odd := [rank for rank, theirs in enumerate(plans) if theirs != plans[0]]:
                raise QuorumError(
                    f"Rank {self.engine.roster.format_names(odd)} reports another order of DDP's buckets "
                    "than the first rank, which sent it. Either may have lied, or a rank that passed it on. "
                    "No update was made. Restart the job on other machines."
                )
            self._agreed_plan = now

    def _spare(self, buckets: list[Bucket]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        wanted = [(bucket.gradients.shape, bucket.gradients.dtype) for bucket in buckets]
        if wanted != [(arrived.shape, arrived.dtype) for _, arrived in self._spares]:
            self._spares = [(torch.empty_like(b.inbox), torch.zeros_like(b.gradients)) for b in buckets]
        return self._spares

    def _record_lie(self, error: LieError) -> None:
        self._noise = SketchNoise(self.engine.n)  # The ranks may have been told different things.
        roster, lie, step = self.engine.roster, error.lie, self._step_number
        ranks = sorted({*lie.liars, *(rank for pair in lie.pairs for rank in pair)})
        data = {"liars": list(error.workers), "pairs": list(map(list, error.pairs))}
        roster.emit("lie", step, f"At step {step}: {error}", ranks, data)
        proofs = [Proof(rank, step, "lie", f"it lied about {lie.subject}", ()) for rank in lie.liars]
        self.engine.policy(step).name_proven(proofs)
