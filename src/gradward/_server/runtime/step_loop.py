"""Drives the coordinator: closes steps on time, computes them off the event loop, and saves."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from gradward._base.errors import ArtefactError, QuorumError, explaining_os_errors
from gradward._server.coordination.coordinator import Coordinator
from gradward._server.runtime.checkpoints import CheckpointStore

_LONGEST_SLEEP = 3600.0
_LEAST_LINGER = 10.0
_FIRST_RETRY, _LONGEST_RETRY = 0.25, 5.0


class StepLoop:
    """Runs a job's steps on the event loop, and saves its checkpoints between them."""

    def __init__(self, coordinator: Coordinator, store: CheckpointStore) -> None:
        self._coordinator, self._job, self._store = coordinator, coordinator.job, store
        self.between_steps = asyncio.Lock()  # Held while the guard, the model or the files are in use.
        # One thread, so that torch and the kernels keep one pool.
        self._thread = ThreadPoolExecutor(1, "gradward-step")
        self._woken, self._changed = asyncio.Event(), asyncio.Event()
        self._stops = 0
        self._assessed = self._diverged = False

    def wake(self) -> None:
        """Call this when something has happened that may close the step."""
        self._woken.set()

    def stop(self) -> None:
        """Save, and end. Asked twice, it no longer waits for room on the disk."""
        self._stops += 1
        self.wake()

    def notify(self) -> None:
        """Wake the calls that wait for the model."""
        event, self._changed = self._changed, asyncio.Event()
        event.set()

    async def changed(self) -> None:
        """Wait for the next `notify`."""
        await self._changed.wait()

    async def run(self) -> None:
        """Until the job is finished or stopped, or fails. In each case what it has learnt is then saved."""
        job = self._job
        with self._thread:
            async with self.between_steps:
                await self._save(True)
            try:
                await self._train()
            except Exception as error:
                await self._save_until_done(error)
                if isinstance(error, QuorumError):
                    raise QuorumError(job.failure) from None
                raise
            await self._save_until_done()

    async def wait_for_stragglers(self, busy: Callable[[], bool]) -> None:
        """Keep serving until all have fetched the finished model and left, or for two deadlines."""
        job = self._job
        patience = max(2 * job.spec.deadline, _LEAST_LINGER)
        until = job.clock() + patience
        # A download that is under way gets as long again.
        while job.stragglers and not self._stops and job.clock() < until + patience * busy():
            self._woken.clear()
            await self._sleep(min(patience, 1))
        async with self.between_steps:
            with contextlib.suppress(ArtefactError):  # It only spares a restart the wait for those who left.
                await self.save_roster(anyway=True)

    async def save_roster(self, anyway: bool = False) -> None:
        """With `between_steps` held. Raises `ArtefactError` if it cannot be written."""
        roster = self._store.roster(self._job)
        if anyway or self._store.is_behind(roster):
            await _write("The roster", partial(self._store.save_roster, roster))

    async def _train(self) -> None:
        job, coordinator = self._job, self._coordinator
        while not (job.finished or self._stops):
            self._woken.clear()
            phase, left = coordinator.phase, coordinator.seconds_left()
            if coordinator.phase != phase:
                self.notify()
            if left == 0:
                async with self.between_steps:
                    await self._step()
            else:
                await self._sleep(left or _LONGEST_SLEEP)

    async def _sleep(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, _LONGEST_SLEEP)):
                await self._woken.wait()

    async def _step(self) -> None:
        job, coordinator, store = self._job, self._coordinator, self._store
        if coordinator.seconds_left() != 0:  # An operator has acted meanwhile.
            return
        await asyncio.get_running_loop().run_in_executor(
            self._thread, coordinator.compute, coordinator.close_step()
        )
        # Workers should not hear of a verdict, or of the end, that a crash could still undo. On a full disk
        # they get the finished model all the same, since theirs may be the only copies to survive.
        if job.membership.steps >= job.spec.steps:
            with contextlib.suppress(ArtefactError):
                await self._save_final()
        else:
            await self._try_to_save(False)
        coordinator.open_step()
        self.notify()
        if store.is_due(job.step) and not job.finished:
            await self._try_to_save(True)

    async def _try_to_save(self, checkpoint: bool) -> None:
        try:
            await self._save(checkpoint)
        except ArtefactError as error:
            self._job.log("checkpoint_failed", f"{error} Training goes on.")

    async def _save(self, checkpoint: bool) -> None:
        job, store = self._job, self._store
        await self.save_roster()
        if checkpoint and store.saved_step != job.membership.steps:
            await _write("A checkpoint", partial(store.save, job, store.roster(job)))

    async def _save_until_done(self, cause: Exception | None = None) -> None:
        """What is in memory is the only copy, so a full disk is waited out."""
        job, pause = self._job, _FIRST_RETRY
        while True:
            self._woken.clear()
            try:
                async with self.between_steps:
                    await self._save_final(cause)
                job.unsaved = None
                return
            except ArtefactError as error:
                if self._stops > 1:
                    raise ArtefactError(f"{error} {self._what_is_lost()}") from None
                if job.unsaved is None:
                    job.unsaved = (
                        f"{error} The server waits, and keeps the model of step {job.membership.steps:,} "
                        "until it is saved. To end without it, send SIGTERM or press Ctrl-C twice in all."
                    )
                    job.log.always("checkpoint_failed", job.unsaved)
            stops, until = self._stops, job.clock() + pause
            while self._stops == stops and (left := until - job.clock()) > 0:  # Workers' calls wake it too.
                self._woken.clear()
                await self._sleep(left)
            pause = min(2 * pause, _LONGEST_RETRY)

    async def _save_final(self, cause: Exception | None = None) -> None:
        """It can be called again, and then writes only what is missing."""
        job, store = self._job, self._store
        if not self._assessed:
            self._assessed = True
            await asyncio.to_thread(self._assess, cause)
        whole = not job.learner.half_stepped
        try:
            if whole and not self._diverged and store.model_file is None:
                await _write("The model", partial(store.export, job))
        finally:  # Either file may be possible where the other is not.
            await self._save(whole)

    def _assess(self, cause: Exception | None) -> None:
        job = self._job
        failure = job.assess()
        self._diverged = failure is not None and failure.diverged
        if failure is None and cause is None:
            return
        words = [str(each) for each in (cause, failure) if each is not None]
        if self._diverged and (good := self._store.last_good(job)) is not None:
            words.append(
                f"The last good checkpoint is {good}. To go on from it, fix the cause, such as the learning "
                "rate, and move any newer ones out of its folder."
            )
        job.failure = " ".join(words)
        job.log.always("job_failed", job.failure)

    def _what_is_lost(self) -> str:
        saved, step = self._store.saved_step, self._job.membership.steps
        if saved == step:
            return "The last checkpoint has all the steps: make room, and run the command again."
        kept = f"only in {self._store.model_file}" if self._store.model_file else "lost"
        return f"The steps from {saved:,} to {step:,} are {kept}. The same command does them again."


async def _write(what: str, save: Callable[[], object]) -> None:
    fix = "Make room in run_dir, or fix its permissions."
    with explaining_os_errors(f"{what} could not be written", fix, ArtefactError):
        await asyncio.to_thread(save)
