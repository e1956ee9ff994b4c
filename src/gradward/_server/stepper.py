"""Drives the coordinator: closes steps on time, computes them off the event loop, and saves."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gradward._errors import ArtefactError
from gradward._protocol.coordinator import Coordinator
from gradward._server.store import Store

_LONGEST_NAP = 3600.0
_LEAST_FAREWELL = 10.0


class Stepper:
    def __init__(self, job: Coordinator, store: Store) -> None:
        self._job, self._store = job, store
        self.between_steps = asyncio.Lock()  # Held while the guard, the model or the files are in use.
        # One thread, so that torch and the kernels keep one pool.
        self._thread = ThreadPoolExecutor(1, "gradward-step")
        self._poked, self._news = asyncio.Event(), asyncio.Event()
        self._stopping = False

    def poke(self) -> None:
        """Something has happened that may close the step."""
        self._poked.set()

    def stop(self) -> None:
        self._stopping = True
        self.poke()

    def announce(self) -> None:
        """Wake the calls that wait for the model."""
        news, self._news = self._news, asyncio.Event()
        news.set()

    async def news(self) -> None:
        await self._news.wait()

    async def run(self) -> None:
        """Until the job is finished or stopped. Either way, all its steps are then on the disk."""
        job = self._job
        with self._thread:
            async with self.between_steps:
                await self._keep(True, strict=True)
            while not (job.finished or self._stopping):
                self._poked.clear()
                phase, left = job.phase, job.seconds_left()
                if job.phase != phase:
                    self.announce()
                if left == 0:
                    async with self.between_steps:
                        await self._step()
                    continue
                await self._nap(left or _LONGEST_NAP)
            async with self.between_steps:
                await self._keep(True, strict=True)

    async def see_off(self, busy: Callable[[], bool]) -> None:
        """Stay until all have fetched the finished model and left. A late one has two deadlines to call."""
        job = self._job
        patience = max(2 * job.terms.deadline, _LEAST_FAREWELL)
        until = job.clock() + patience
        # A download that is under way gets as long again.
        while job.stragglers and not self._stopping and job.clock() < until + patience * busy():
            self._poked.clear()
            await self._nap(min(patience, 1))
        async with self.between_steps:
            await self._keep(False, anyway=True)

    async def _nap(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, _LONGEST_NAP)):
                await self._poked.wait()

    async def keep_roster(self, anyway: bool = False) -> None:
        """With `between_steps` held. Raises `ArtefactError` if it cannot be written."""
        roster = self._store.roster(self._job)
        if anyway or self._store.is_behind(roster):
            await self._write("The roster", self._store.save_roster, roster)

    async def _step(self) -> None:
        job, store = self._job, self._store
        if job.seconds_left() != 0:  # An operator has acted meanwhile.
            return
        await asyncio.get_running_loop().run_in_executor(self._thread, job.compute, job.close_step())
        # Workers must not hear of a verdict, or of the end, that a crash could still undo.
        if job.guard.steps >= job.terms.steps:
            await self._keep(True, strict=True)
        elif job.guard.named.keys() != job.named.keys():
            await self._keep(False)
        job.open_step()
        self.announce()
        if store.is_due(job.step):
            await self._keep(True)

    async def _keep(self, checkpoint: bool, strict: bool = False, anyway: bool = False) -> None:
        job, store = self._job, self._store
        try:
            await self.keep_roster(anyway)
            if checkpoint and store.is_unsaved(job.guard.steps):
                await self._write("A checkpoint", lambda roster: store.save(job, roster), store.roster(job))
        except ArtefactError as error:
            job.cry("checkpoint_failed", f"{error}{'' if strict else ' Training goes on.'}")
            if strict:
                raise

    async def _write(
        self, what: str, save: Callable[[Mapping[str, Any]], None], roster: Mapping[str, Any]
    ) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(None, save, roster)
        except OSError as error:
            raise ArtefactError(
                f"{what} could not be written: {error.strerror}. Make room in run_dir, or mend its "
                "permissions."
            ) from None
