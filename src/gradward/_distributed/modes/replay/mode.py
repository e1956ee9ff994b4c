"""DDP's hook, with replay audits. All ranks audit in the same steps, since one that is busy holds up all."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from gradward._base.errors import ConfigError
from gradward._base.events import Event, announce
from gradward._base.text import printable
from gradward._core.aggregation.rows import Layout, Rows
from gradward._core.guard.engine import Engine
from gradward._core.guard.measurements import Proof, StepMeasurements
from gradward._core.guard.summary import Summary
from gradward._core.replay.replayer import BufferKey, Replayer, ReplayRequest, copy_buffers
from gradward._core.replay.settings import ReplayFunction
from gradward._core.replay.stats import ReplayStats
from gradward._core.replay.weight_check import WeightCheck
from gradward._distributed.adapters.ddp import Bucket
from gradward._distributed.eager import eager
from gradward._distributed.exchange import Exchange
from gradward._distributed.job import Job
from gradward._distributed.modes.commit_reveal import CommitReveal
from gradward._distributed.modes.replay.jury import Hearing, rounds
from gradward._distributed.modes.replay.panel import Panel, Report
from gradward._distributed.modes.seeding import SeededGuard
from gradward._distributed.replicas import comparison as replicas


class ReplayGuard(SeededGuard):
    _counts_passes = True  # The user's function is told which pass to repeat by its `step`.

    def __init__(
        self,
        engine: Engine,
        job: Job,
        exchange: Exchange,
        model: DistributedDataParallel,
        interval: int | None,
        rebuild: ReplayFunction,
    ) -> None:
        super().__init__(engine, job, exchange, model, interval, exchange.rank)
        weights = list(job.parameters.values())
        self._replayer = Replayer(rebuild, job.module, weights)
        self._docket = ReplayStats(**engine.settings.checks["replay"])
        self._coin = CommitReveal(exchange.rank)
        with self._liveness.waiting():
            self._coin.pledges = exchange.all_gather_bytes(self._coin.pledge())
        self._shown: tuple[torch.Tensor, Any] | None = None  # All shares of the coin, and their arrival.
        self._earlier_buffers: dict[BufferKey, torch.Tensor] = {}
        self._doubted: set[int] = set()  # Their replays have been wrong, so others audit in their place.

    def summary(self) -> Summary:
        return Summary(super().summary(), replay=self._docket.summary())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._docket.restart()

    def _gaps(self) -> list[str]:
        return self._docket.not_covered(super()._gaps())

    def _begin_step(self) -> None:
        self._earlier_buffers = copy_buffers(self._job.module)

    @eager
    def _pre_forward(self, stock: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Any:
        if self._replayer.running:
            raise ConfigError("replay called the DDP model. It must use the model that it is handed.")
        return super()._pre_forward(stock, *inputs, **keywords)

    def _rows(self, buckets: list[Bucket], layout: Layout) -> Rows:
        """Every row is in by now. Only then does this rank show its share, while the rows are measured.

        It goes straight to each rank: in a sum, one rank could write into another's place and get it named.
        """
        if self._shown is not None:  # The last step ended before its audit.
            self._toss(*self._shown)
        exchange = self._exchange
        mine = torch.frombuffer(bytearray(self._coin.show() * exchange.size), dtype=torch.uint8)
        shares = torch.empty_like(mine := mine.to(exchange.device))
        self._shown = shares, exchange._all_to_all(shares, mine, [], [])
        self._prove = functools.partial(self._audit, buckets, *self._shown)
        return super()._rows(buckets, layout)

    def _toss(self, shares: torch.Tensor, arriving: Any) -> tuple[bytes, set[int]]:
        self._shown = None
        arriving.wait()
        lines = shares.view(self._exchange.size, -1).cpu().numpy()
        return self._coin.toss([line.tobytes() for line in lines], self._engine.roster.proven)

    def _audit(
        self, buckets: list[Bucket], shares: torch.Tensor, arriving: Any, measured: StepMeasurements
    ) -> list[Proof]:
        (key, cheats), docket, step = self._toss(shares, arriving), self._docket, self._engine.steps
        reason = "it showed another share of the coin that draws the audits than it had pledged"
        proofs = [Proof(rank, step, "lie", reason, ()) for rank in sorted(cheats)]
        if cheats or docket.in_first_audits or int.from_bytes(key[:8], "little") < docket.share * 2**64:
            with self._usage.unheard():
                proofs += self._proofs(buckets, measured, key)
        return proofs

    def _proofs(self, buckets: list[Bucket], measured: StepMeasurements, key: bytes) -> list[Proof]:
        engine, docket, tolerance = self._engine, self._docket, self._docket.tolerance
        # A rank that statistics have named may be honest. Without it, the bad could be the majority here.
        unproven = ~engine.roster.flags(engine.roster.proven)
        majority = int(np.count_nonzero(unproven)) // 2 + 1
        # A rank that has run out of data has old weights, so it can no more judge than be judged.
        bench = np.flatnonzero(measured.present & unproven).tolist()
        # Zeros, as from a rank that pads its epoch, can steer nothing.
        idle = [rank for rank in bench if measured.rows.norms().value[rank] == 0]
        targets = [rank for rank in bench if measured.finite[rank] and rank not in idle]
        if len(bench) <= majority or not targets:
            return []
        panel = self._panel(buckets, measured)
        auditors = [rank for rank in bench if rank not in self._doubted]
        reports: dict[int, tuple[int, Report]] = {}
        for pairs in filter(None, rounds(key, targets, auditors if len(auditors) >= majority else bench)):
            reports |= {pairs[auditor]: (auditor, report) for auditor, report in panel.check(pairs).items()}
        missed, proofs, unsettled = dict[int, float](), [], []
        for suspect, (auditor, report) in sorted(reports.items()):
            if report.gap <= tolerance and not any(report.counts):
                continue
            jurors = [rank for rank in bench if rank != suspect]
            hearing = Hearing(suspect, np.array(jurors), panel.hear(suspect, jurors), majority)
            if proof := self._convict(panel, hearing):
                proofs.append(proof)
            elif hearing.gap > tolerance:
                unsettled.append(suspect)
            else:
                if hearing.gaps[suspect, auditor] > tolerance or any(report.counts):
                    self._doubt(auditor)
                continue
            missed[suspect] = hearing.gap
            if 2 * len(missed) >= len(bench) - len(idle):
                docket.record_failure(
                    engine, missed.values(), len(bench) - len(idle), self._replayer.last_error
                )
                return []
        if unsettled:
            engine.roster.notice("replay_unsettled", engine.steps, unsettled)
        docket.record(engine, len(targets), [rank for rank in targets if rank not in missed])
        return proofs

    def _panel(self, buckets: list[Bucket], measured: StepMeasurements) -> Panel:
        engine, self._replayer.last_error = self._engine, None
        # A step in eval mode takes no copies, and those of an earlier step would be stale.
        buffers = self._earlier_buffers if self._dice_step == engine.steps else {}

        def job_of(rank: int) -> ReplayRequest:
            worker, scale = engine.settings.workers[rank], measured.scale or 1.0
            return ReplayRequest(worker, engine.steps, self._seed(rank), scale, buffers)

        tolerance = self._docket.tolerance
        weights = WeightCheck(self._replayer, self._turnstile.optimizers, tolerance)
        rest = self._job.parameters, buckets, measured.rows.layout
        return Panel(self._exchange, self._replayer, weights, tolerance, job_of, *rest)

    def _convict(self, panel: Panel, hearing: Hearing) -> Proof | None:
        """By the whole gradient, or else weight by weight. Either takes a majority."""
        engine, docket, suspect, jurors = self._engine, self._docket, hearing.suspect, hearing.jurors.tolist()
        if self._has_drifted(suspect):
            return None
        if len(hearing.witnesses(docket.tolerance)):
            limit = max(docket.tolerance, panel.leeway(suspect, jurors))
            if len(witnesses := hearing.witnesses(limit)):
                gap, by = float(np.median(hearing.gaps[suspect, witnesses])), f"{len(witnesses)} other ranks"
                return docket.proof(
                    engine, suspect, gap, limit, by, panel.most_changed(suspect, witnesses[0])
                )
        reports = panel.check(dict.fromkeys(jurors, suspect), thorough=True).values()
        found = sorted((report.counts for report in reports if any(report.counts)), key=sum)
        if len(found) < hearing.majority:
            return None
        return docket.proof_by_weight(engine, suspect, found[len(found) // 2], f"{len(found)} other ranks")

    def _has_drifted(self, rank: int) -> bool:
        """After an uneven Join the ranks' schedules may differ, and so their weights, through no fault."""
        if not self._weights.uneven:
            return False
        voters = ~self._engine.roster.flags(self._engine.roster.proven)
        return rank in replicas.compare(self._exchange, self._job.parameters, voters, 1, repair=False).odd

    def _doubt(self, auditor: int) -> None:
        """That names nobody: the rank may only lack another's data."""
        step, roster = self._engine.steps, self._engine.roster
        if auditor == self._exchange.rank and auditor not in self._doubted and self._replayer.last_error:
            announce(
                Event("auditor_wrong", step, printable(self._replayer.last_error), roster.names([auditor]))
            )
        self._doubted.add(auditor)
        roster.notice("auditor_wrong", step, [auditor])
