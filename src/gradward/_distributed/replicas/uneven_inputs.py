"""Uneven inputs. Under `Join`, a rank without data goes on sending zeros, which must count for nothing."""

from collections.abc import Callable

import numpy as np
from torch.distributed.algorithms.join import JoinHook

from gradward._base.errors import GradwardError
from gradward._core.arrays import Flags, Indices
from gradward._distributed.exchange import Exchange
from gradward._distributed.liveness.monitor import Liveness


class Attendance:
    def __init__(self, n: int) -> None:
        self.absent = False  # Whether this rank is only standing by.
        self.refusal: GradwardError | None = None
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


class GuardedJoinHook(JoinHook):
    def __init__(
        self,
        stock: JoinHook,
        attendance: Attendance,
        liveness: Liveness,
        finish: Callable[[Callable[[], None]], None],
    ) -> None:
        self._stock, self._attendance, self._liveness, self._finish = stock, attendance, liveness, finish

    def main_hook(self) -> None:
        attendance = self._attendance
        attendance.absent, attendance.refusal = True, None
        try:
            with self._liveness.waiting():
                self._stock.main_hook()
        finally:
            attendance.absent = False
        if attendance.refusal is not None:
            raise attendance.refusal

    def post_hook(self, is_last_joiner: bool) -> None:
        with self._liveness.waiting():
            self._finish(lambda: self._stock.post_hook(is_last_joiner))
