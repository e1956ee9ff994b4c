"""Keeps whole replicas the same, in place of the broadcasts from rank 0 that would trust that rank."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gradward._base.events import Event
from gradward._base.text import listed
from gradward._core import Flags, Guard, Indices, Outcome
from gradward._distributed.exchange import Exchange
from gradward._distributed.hooks import OptimizerStepHooks
from gradward._distributed.job import Job
from gradward._distributed.liveness.monitor import Liveness
from gradward._distributed.replicas.buffers import Buffers
from gradward._distributed.replicas.comparison import is_plain
from gradward._distributed.replicas.digests import KeyedSums, sha256_digests
from gradward._distributed.replicas.weights import Weights


class Attendance:
    """Tracks which ranks still have data. Under `Join` the others send zeros, which count for nothing."""

    def __init__(self, n: int) -> None:
        self.absent = False  # Whether this rank has run out of data.
        self._missed = np.zeros(n, dtype=np.int64)  # The steps since each rank last had data.

    @property
    def was_uneven(self) -> bool:
        return bool(self._missed.any())

    def note(self, present: Flags) -> None:
        self._missed = np.where(present, 0, self._missed + 1)

    def latest(self, ranks: Flags) -> Flags:
        """Those of `ranks` that had data for longest."""
        latest: Flags = ranks & (self._missed == self._missed[ranks].min())
        return latest

    def level_with(self, ranks: Flags) -> Flags:
        """All ranks that had data for just as long as `ranks`."""
        level: Flags = self._missed == self._missed[ranks].max()
        return level

    def present_among(self, ranks: Flags, exchange: Exchange) -> Flags:
        """Those of `ranks` that still have data, or else the last that had."""
        present: Flags = ranks & [not flag[0] for flag in exchange.all_gather_bytes(bytes([self.absent]))]
        return present if present.any() else self.latest(ranks)

    @staticmethod
    def with_tie_breaker(voters: Flags, ranks: Flags) -> Indices:
        """Two voters cannot outvote each other, so one of `ranks` adds the values last agreed on."""
        spare = np.flatnonzero(ranks & ~voters)[: int(voters.sum() == 2)]
        return np.union1d(np.flatnonzero(voters), spare)


class ReplicaSync:
    """Decides when the replicas' weights are compared and their buffers shared, and whose values stand."""

    def __init__(
        self, job: Job, guard: Guard, hooks: OptimizerStepHooks, liveness: Liveness, buffers: Buffers | None
    ) -> None:
        """Without `buffers` the framework's own broadcast of them stays."""
        self._model, self._exchange = job.model, job.need_exchange()
        self._guard, self._hooks, self._liveness, self._buffers = guard, hooks, liveness, buffers
        self.attendance = Attendance(guard.engine.n)
        self._sums = KeyedSums(job.handshake.token, self._exchange.device)
        digests = sha256_digests if "verify" in job.features else self._sums
        self.weights = Weights(job.model, hooks.optimizers, self._exchange, job.options.verify_every, digests)
        # While the buffers are constants, such as masks, their sums are all that need travel.
        self._constant = "verify" not in job.features
        self._compared = False  # A checkpoint may be loaded between protect() and the first step.
        self._reported_buffers = False

    def compare_initial_weights(self) -> None:
        with self._liveness.waiting():
            self.weights.verify(self._guard.engine, 0, initial=True)

    def sum_if_due(self, same_step: bool) -> torch.Tensor:
        """For a mode to gather along with the step: the weights' keyed sum, which is odd, or else zero."""
        if self._is_due(self._guard.engine.steps, same_step):
            return self._sums.of_all(self.weights.parameters().values()) * 2 + 1
        return torch.zeros((), dtype=torch.int64, device=self._exchange.device)

    def after_step(self, outcome: Outcome, new_verdict: bool, sums: Indices | None = None) -> None:
        """Compare the weights if that is due. A new verdict may have its cause in them."""
        engine = self._guard.engine
        step = engine.steps - 1
        self.attendance.note(outcome.present)
        if (new_verdict or self._is_due(step, outcome.measured.same_step)) and outcome.present.all():
            self._compared = True
            if sums is not None and sums[0] and (sums == sums[0]).all():
                self.weights.note_agreement(step)
            else:
                self.weights.verify(engine, step)
                engine.policy(step).stop_if_named()

    def sync_buffers(self, stock: Callable[[], None], uneven: bool) -> None:
        """Before a forward pass. `stock` is the framework's way. With `uneven`, ranks may lack data."""
        with self._liveness.waiting():
            if self._buffers is None:
                return stock()
            if self._constant:
                sums = self._exchange.all_gather(self._sums.of_all(self._shared_buffers().values())).cpu()
                if bool((sums == sums[0]).all()):
                    return None
                self._constant = False
            voters = self._voters()
            return self._share_buffers(
                self.attendance.present_among(voters, self._exchange) if uneven else voters
            )

    @torch.no_grad()
    def after_join(self, stock: Callable[[], None]) -> None:
        """`stock` would hand out the weights of the highest rank that finished last, whoever that is."""
        engine, attendance, settings = self._guard.engine, self.attendance, self._guard.engine.settings
        self.weights.uneven |= attendance.was_uneven
        if settings.action == "watch" or (settings.rule.name == "mean" and not engine.named.any()):
            return stock()
        leaders = attendance.latest(~engine.named)
        # A verdict may be wrong, so the named vote too where that makes a majority of the job.
        if 2 * (level := attendance.level_with(leaders) & self._voters()).sum() > engine.n:
            leaders = level
        self._share_buffers(leaders)
        if not attendance.was_uneven:
            self.weights.verify(engine, engine.steps)
        return self._hooks.scale.follow(self._exchange, self.weights.follow(leaders))

    @torch.no_grad()
    def vouch(self, state_dict: Mapping[str, Any] | None) -> str:
        with self._liveness.waiting():
            stored = self._model.module.state_dict().keys()
            shared = {} if self._buffers is None else self._shared_buffers()
            if shared:
                self._share_buffers(self._voters())
            saved = {name: buffer for name, buffer in shared.items() if name in stored}
            return self.weights.vouch(self._guard.engine, saved, state_dict)

    def gaps(self) -> Iterator[str]:
        if unchecked := sorted(map(repr, {*self.weights.unchecked, *self.weights.by_script})):
            yield f"Not compared between replicas: {listed(unchecked)}."
        if self._buffers is None:
            if self._shared_buffers():
                yield "Buffers: they are copied from rank 0, as in plain DDP."
        elif followed := sorted(map(repr, self._buffers.followed)):
            yield f"Buffers that only rank 0 updates, and that all copy from it: {listed(followed)}."

    def _is_due(self, step: int, same_step: bool) -> bool:
        return (step % self.weights.interval == 0 and not same_step) or not self._compared

    def _shared_buffers(self) -> dict[str, torch.Tensor]:
        named = self._model.module.named_buffers() if self._model.shares_buffers else ()
        return {
            name: buffer for name, buffer in named if name not in self._model.ignored and is_plain(buffer)
        }

    def _voters(self) -> Flags:
        """All but the proven. Any other verdict may be wrong, and must not cost the honest their majority."""
        roster = self._guard.engine.roster
        return ~roster.flags(roster.proven)

    def _share_buffers(self, voters: Flags) -> None:
        engine, buffers = self._guard.engine, self._buffers or Buffers(self._exchange)
        ranks = Attendance.with_tie_breaker(voters, self._voters())
        ranks = ranks[np.argsort((engine.named | ~voters)[ranks], kind="stable")]
        if (wrong := buffers.share(self._shared_buffers(), ranks)) and not self._reported_buffers:
            self._reported_buffers, first = True, engine.roster.names(ranks[:1].tolist())
            message = (
                f"At step {engine.steps}, {listed(list(map(repr, wrong)), 3)} on rank {first[0]} was far "
                "from what most ranks hold. It was replaced, where plain DDP would have copied it to all. If "
                "the script means to change a buffer that much, do so on every rank."
            )
            self._guard.monitor.recorder.emit(
                Event("buffer_replaced", engine.steps, message, first), shared=False
            )
