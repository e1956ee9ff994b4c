"""DDP's hook, with replay audits. All ranks audit in the same steps, since one that is busy holds up all."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from gradward._aggregation.kernels.block import Floats
from gradward._aggregation.kernels.transfer import to_device
from gradward._aggregation.layout import Layout
from gradward._aggregation.rows import Rows
from gradward._collective import replicas
from gradward._collective.coin import SHARE, Coin
from gradward._collective.ddp import Bucket
from gradward._collective.eager import eager
from gradward._collective.exchange import Exchange
from gradward._collective.job import Job
from gradward._collective.replayed.jury import Hearing, rounds
from gradward._collective.replayed.panel import Panel
from gradward._collective.seeded import SeededGuard
from gradward._errors import ConfigError
from gradward._events import Event, announce
from gradward._guard.engine import Engine
from gradward._guard.look import Look, Proof
from gradward._guard.summary import Summary
from gradward._replay import replayer
from gradward._replay.docket import Docket
from gradward._replay.sandbox import Slot, buffers_now
from gradward._replay.terms import Rebuild
from gradward._text import printable

_WORDS = 2 * SHARE // 4  # A share and a pledge, as numbers that a float64 sum carries unharmed.


class ReplayGuard(SeededGuard):
    def __init__(
        self,
        engine: Engine,
        job: Job,
        exchange: Exchange,
        model: DistributedDataParallel,
        interval: int | None,
        rebuild: Rebuild,
    ) -> None:
        super().__init__(engine, job, exchange, model, interval, exchange.rank)
        weights = list(job.parameters.values())
        self._replayer = replayer.Replayer(rebuild, job.module, weights)
        self._docket = Docket(**engine.settings.checks["replay"])
        self._coin = Coin(exchange.rank)
        with self._liveness.waiting():
            self._coin.pledges = exchange.everyones_bytes(self._coin.pledge())
        self._shown: Floats | None = None
        self._earlier_buffers: dict[Slot, torch.Tensor] = {}
        self._doubted: set[int] = set()  # Their replays have been wrong, so others audit in their place.

    def summary(self) -> Summary:
        return Summary(super().summary(), replay=self._docket.summary())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._docket.restart()

    def _gaps(self) -> list[str]:
        return self._docket.gaps(super()._gaps())

    def _begin_step(self) -> None:
        self._earlier_buffers = buffers_now(self._job.module)

    @eager
    def _pre_forward(self, stock: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Any:
        if self._replayer.running:
            raise ConfigError("replay called the DDP model. It must use the model that it is handed.")
        return super()._pre_forward(stock, *inputs, **keywords)

    def _rows(self, buckets: list[Bucket], layout: Layout) -> Rows:
        """Every row is in by now. Only then does this rank show its share, along with the step's sum."""
        if self._shown is not None:  # The last step ended before its audit.
            self._toss()
        words = np.zeros((self._engine.n, _WORDS))
        words[self._exchange.rank] = np.frombuffer(self._coin.show(), "<u4")
        self._shown, self._prove = np.empty(words.size), functools.partial(self._audit, buckets)
        rows = super()._rows(buckets, layout)
        return rows.sharing_next_total(to_device(words.ravel(), rows.device), self._shown)

    def _toss(self) -> tuple[bytes, set[int]]:
        with np.errstate(invalid="ignore"):
            words, self._shown = np.asarray(self._shown).astype("<u4").reshape(-1, _WORDS), None
        return self._coin.toss([line.tobytes() for line in words], self._engine.roster.verdicts)

    def _audit(self, buckets: list[Bucket], look: Look) -> list[Proof]:
        (key, cheats), docket, step = self._toss(), self._docket, self._engine.steps
        reason = "it showed another share of the coin that draws the audits than it had pledged"
        proofs = [Proof(rank, step, "lie", reason, ()) for rank in sorted(cheats)]
        if cheats or docket.on_trial or int.from_bytes(key[:8], "little") < docket.share * 2**64:
            with self._usage.unheard():
                proofs += self._proofs(buckets, look, key)
        return proofs

    def _proofs(self, buckets: list[Bucket], look: Look, key: bytes) -> list[Proof]:
        engine, docket, tolerance = self._engine, self._docket, self._docket.tolerance
        majority = int(np.count_nonzero(~engine.named)) // 2 + 1
        # A rank that has run out of data has old weights, so it can no more judge than be judged.
        bench = np.flatnonzero(look.present & ~engine.named).tolist()
        targets = [rank for rank in bench if look.finite[rank]]
        if len(bench) <= majority or not targets:
            return []
        panel = self._panel(buckets, look)
        auditors = [rank for rank in bench if rank not in self._doubted]
        auditor_of, gaps = dict[int, int](), dict[int, float]()
        for pairs in filter(None, rounds(key, targets, auditors if len(auditors) >= majority else bench)):
            auditor_of |= {target: auditor for auditor, target in pairs.items()}
            gaps |= panel.check(pairs)
        unmatched: dict[int, Hearing] = {}
        for suspect in [rank for rank in targets if gaps[rank] > tolerance]:
            jurors = [rank for rank in bench if rank != suspect]
            hearing = Hearing(suspect, np.array(jurors), panel.hear(suspect, jurors), majority)
            if hearing.gap > tolerance:
                unmatched[suspect] = hearing
            elif hearing.gaps[suspect, auditor_of[suspect]] > tolerance:
                self._doubt(auditor_of[suspect])
            if 2 * len(unmatched) >= len(bench):
                missed = [each.gap for each in unmatched.values()]
                docket.note_void(engine, missed, len(bench), self._replayer.trouble)
                return []
        proofs = [proof for each in unmatched.values() if (proof := self._convict(panel, each))]
        docket.note(engine, len(targets), [rank for rank in targets if rank not in unmatched])
        return proofs

    def _panel(self, buckets: list[Bucket], look: Look) -> Panel:
        engine, self._replayer.trouble = self._engine, None
        # A step in eval mode takes no copies, and those of an earlier step would be stale.
        buffers = self._earlier_buffers if self._dice_step == engine.steps else {}

        def job_of(rank: int) -> replayer.Job:
            worker, scale = engine.settings.workers[rank], look.scale or 1.0
            return replayer.Job(worker, engine.steps, self._seed(rank), scale, buffers)

        rest = self._job.parameters, buckets, look.rows.layout, look.rows.norms().log2()
        return Panel(self._exchange, self._replayer, job_of, *rest)

    def _convict(self, panel: Panel, hearing: Hearing) -> Proof | None:
        suspect = hearing.suspect
        limit = max(self._docket.tolerance, panel.leeway(suspect, hearing.jurors.tolist()))
        if not len(witnesses := hearing.witnesses(limit)) or self._has_drifted(suspect):
            self._engine.roster.notice("replay_unsettled", self._engine.steps, [suspect])
            return None
        gap, by = float(np.median(hearing.gaps[suspect, witnesses])), f"{len(witnesses)} other ranks"
        return self._docket.proof(
            self._engine, suspect, gap, limit, by, panel.most_changed(suspect, witnesses[0])
        )

    def _has_drifted(self, rank: int) -> bool:
        """After an uneven Join the ranks' schedules may differ, and so their weights, through no fault."""
        if not self._weights.uneven:
            return False
        voters = ~self._engine.named
        return rank in replicas.compare(self._exchange, self._job.parameters, voters, 1, repair=False).odd

    def _doubt(self, auditor: int) -> None:
        """That names nobody: the rank may only lack another's data."""
        step, roster = self._engine.steps, self._engine.roster
        if auditor == self._exchange.rank and auditor not in self._doubted and self._replayer.trouble:
            announce(Event("auditor_wrong", step, printable(self._replayer.trouble), roster.names([auditor])))
        self._doubted.add(auditor)
        roster.notice("auditor_wrong", step, [auditor])
