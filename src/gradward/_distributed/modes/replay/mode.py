"""Replay audits: ranks recompute each other's gradients. All audit in the same steps, since all wait."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gradward._base.errors import ConfigError
from gradward._base.events import Event, announce
from gradward._base.text import printable
from gradward._core import (
    BufferKey,
    Outcome,
    Proof,
    Replayer,
    ReplayRequest,
    ReplayStats,
    Rows,
    StepInputs,
    StepMeasurements,
    Summary,
    WeightCheck,
    copy_buffers,
)
from gradward._distributed.job import Job
from gradward._distributed.modes.plain import BackwardPass, Bucket, PlainMode
from gradward._distributed.modes.randomness import CommitReveal, StepSeeding
from gradward._distributed.modes.replay.comparison import CrossReplay, Recheck, Report, audit_rounds
from gradward._distributed.modes.replay.diagnosis import Diagnosis
from gradward._distributed.replicas.comparison import compare


class ReplayMode(PlainMode):
    """Audits a random share of the steps, and names a rank whose gradient is not what its batch gives.

    It also recomputes every gross outlier, to find its cause.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.options.replay is not None
        self._seeding = StepSeeding(job, self.reducer.liveness, job.rank)
        self._replayer = Replayer(job.options.replay, job.model.module, list(job.model.parameters.values()))
        self._stats = ReplayStats(**self.engine.settings.checks["replay"])
        self._diagnosis = Diagnosis(self._stats, self.reducer.batches, self._has_drifted)
        self._coin = CommitReveal(job.rank)
        with self.reducer.liveness.waiting():
            self._coin.commitments = self.exchange.all_gather_bytes(self._coin.commit())
        self._revealed: tuple[torch.Tensor, Any] | None = None  # All shares of the coin, and their arrival.
        self._earlier_buffers: dict[BufferKey, torch.Tensor] = {}
        self._distrusted: set[int] = set()  # Their replays have been wrong, so others audit in their place.

    def gaps(self) -> list[str]:
        return self._stats.not_covered(super().gaps())

    def summary(self) -> Summary:
        return Summary(super().summary(), replay=self._stats.summary())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._seeding.step = None
        self._stats.restart()

    def before_sync(self) -> None:
        if self._replayer.running:
            raise ConfigError("replay called the DDP model. It must use the model that it is handed.")

    def before_forward(self) -> None:
        super().before_forward()
        if self._seeding.enter(self.engine.steps):
            self._earlier_buffers = copy_buffers(self.job.model.module)

    def after_forward(self) -> None:
        self._seeding.leave()

    def judge(self, backward: BackwardPass, rows: Rows, inputs: StepInputs) -> Outcome:
        engine, revealed = self.engine, self._reveal_share()
        # Each pass is a step of its own, since the user's function is told which to repeat by its `step`.
        with self.reducer.stepping(rows, replace(inputs, same_step=False), screen=False) as step:
            replays = functools.partial(self._cross_replay, backward.buckets, step.measured)
            faulty = self._diagnosis.run(engine, step, self._not_finite(step.measured), replays)
            if engine.screen(step):
                outliers = sorted(engine.tally.find_outliers(step.measured)[0])
                faulty += self._diagnosis.run(engine, step, outliers, replays)
                proofs = self._audit(backward.buckets, step.measured, *self._toss(*revealed))
                # That audit may have shown that the function is wrong.
                engine.apply_proofs(step, faulty + proofs if self._stats.working else proofs)
        return engine.decide(step)

    @staticmethod
    def _not_finite(measured: StepMeasurements) -> list[int]:
        """The senders of such gradients, unless the loss scale or a diverged model may be the cause."""
        senders = np.flatnonzero(measured.present & ~measured.finite)
        return [] if measured.scale or 2 * len(senders) >= measured.present.sum() else senders.tolist()

    def _reveal_share(self) -> tuple[torch.Tensor, Any]:
        """Every gradient is in by now. Only then does this rank reveal its share of the coin.

        It goes straight to each rank: in a sum, one rank could write into another's place and get it named.
        """
        if self._revealed is not None:  # The last step ended before its audit.
            self._toss(*self._revealed)
        exchange = self.exchange
        mine = torch.frombuffer(bytearray(self._coin.reveal() * exchange.size), dtype=torch.uint8)
        shares = torch.empty_like(mine := mine.to(exchange.device))
        self._revealed = shares, exchange.all_to_all(shares, mine, [], [])
        return self._revealed

    def _toss(self, shares: torch.Tensor, arriving: Any) -> tuple[bytes, set[int]]:
        self._revealed = None
        arriving.wait()
        lines = shares.view(self.exchange.size, -1).cpu().numpy()
        return self._coin.toss([line.tobytes() for line in lines], self.engine.roster.proven)

    def _audit(
        self, buckets: list[Bucket], measured: StepMeasurements, key: bytes, liars: set[int]
    ) -> list[Proof]:
        reason = "it revealed another share of the coin that draws the audits than it had committed to"
        proofs = [Proof(rank, self.engine.steps, "lie", reason, ()) for rank in sorted(liars)]
        drawn = int.from_bytes(key[:8], "little") < self._stats.share * 2**64
        if liars or drawn or self._stats.in_first_audits:
            proofs += self._proofs(buckets, measured, key)
        return proofs

    def _proofs(self, buckets: list[Bucket], measured: StepMeasurements, key: bytes) -> list[Proof]:
        engine, stats, tolerance = self.engine, self._stats, self._stats.tolerance
        # A rank that statistics have named may be honest. Without it, the bad could be the majority here.
        unproven = ~engine.roster.flags(engine.roster.proven)
        majority = int(np.count_nonzero(unproven)) // 2 + 1
        # A rank that has run out of data has old weights, so it can no more judge than be judged.
        eligible = np.flatnonzero(measured.present & unproven).tolist()
        # Zeros, as from a rank that pads its epoch, can steer nothing.
        idle = [rank for rank in eligible if measured.rows.norms().value[rank] == 0]
        targets = [rank for rank in eligible if measured.finite[rank] and rank not in idle]
        if len(eligible) <= majority or not targets:
            return []
        replays = self._cross_replay(buckets, measured)
        auditors = [rank for rank in eligible if rank not in self._distrusted]
        reports: dict[int, tuple[int, Report]] = {}
        for pairs in filter(
            None, audit_rounds(key, targets, auditors if len(auditors) >= majority else eligible)
        ):
            reports |= {pairs[auditor]: (auditor, report) for auditor, report in replays.check(pairs).items()}
        missed, proofs, unsettled = dict[int, float](), [], []
        for suspect, (auditor, report) in sorted(reports.items()):
            if report.gap <= tolerance and not any(report.counts):
                continue
            checkers = [rank for rank in eligible if rank != suspect]
            recheck = Recheck(suspect, np.array(checkers), replays.recheck(suspect, checkers), majority)
            if proof := self._prove(replays, recheck):
                proofs.append(proof)
            elif recheck.gap > tolerance:
                unsettled.append(suspect)
            else:
                if recheck.gaps[suspect, auditor] > tolerance or any(report.counts):
                    self._distrust(auditor)
                continue
            missed[suspect] = recheck.gap
            if 2 * len(missed) >= len(eligible) - len(idle):
                stats.record_failure(
                    engine, missed.values(), len(eligible) - len(idle), self._replayer.last_error
                )
                return []
        if unsettled:
            engine.roster.emit_once("replay_unsettled", engine.steps, unsettled)
        stats.record(engine, len(targets), [rank for rank in targets if rank not in missed])
        return proofs

    def _cross_replay(self, buckets: list[Bucket], measured: StepMeasurements) -> CrossReplay:
        engine, self._replayer.last_error = self.engine, None
        # A step in eval mode takes no copies, and those of an earlier step would be stale.
        buffers = self._earlier_buffers if self._seeding.step == engine.steps else {}

        def request_for(rank: int) -> ReplayRequest:
            worker, scale = engine.settings.workers[rank], measured.scale or 1.0
            return ReplayRequest(worker, engine.steps, self._seeding.seed(rank, engine.steps), scale, buffers)

        tolerance = self._stats.tolerance
        weights = WeightCheck(self._replayer, self.hooks.optimizers, tolerance)
        parameters, layout = self.job.model.parameters, measured.rows.layout
        return CrossReplay(
            self.exchange, self._replayer, weights, tolerance, request_for, parameters, buckets, layout
        )

    def _prove(self, replays: CrossReplay, recheck: Recheck) -> Proof | None:
        """By the whole gradient, or else weight by weight. Either takes a majority."""
        engine, stats = self.engine, self._stats
        suspect, checkers = recheck.suspect, recheck.checkers.tolist()
        if self._has_drifted(suspect):
            return None
        if len(recheck.majority_against(stats.tolerance)):
            limit = max(stats.tolerance, replays.rounding_error(suspect, checkers))
            if len(against := recheck.majority_against(limit)):
                gap, by = float(np.median(recheck.gaps[suspect, against])), f"{len(against)} other ranks"
                return stats.proof(engine, suspect, gap, limit, by, replays.most_changed(suspect, against[0]))
        reports = replays.check(dict.fromkeys(checkers, suspect), thorough=True).values()
        found = sorted((report.counts for report in reports if any(report.counts)), key=sum)
        if len(found) < recheck.majority:
            return None
        return stats.proof_by_weight(engine, suspect, found[len(found) // 2], f"{len(found)} other ranks")

    def _has_drifted(self, rank: int) -> bool:
        """After an uneven Join the ranks' schedules may differ, and so their weights, through no fault."""
        if not self.replicas.weights.uneven:
            return False
        voters = ~self.engine.roster.flags(self.engine.roster.proven)
        digests, parameters = self.replicas.weights.digests, self.job.model.parameters
        return rank in compare(self.exchange, digests, parameters, voters, 1, repair=False).differing

    def _distrust(self, auditor: int) -> None:
        """Have others audit in its place. It is not named, since it may only lack another rank's data."""
        step, roster = self.engine.steps, self.engine.roster
        if auditor == self.exchange.rank and auditor not in self._distrusted and self._replayer.last_error:
            announce(
                Event("auditor_wrong", step, printable(self._replayer.last_error), roster.names([auditor]))
            )
        self._distrusted.add(auditor)
        roster.emit_once("auditor_wrong", step, [auditor])
