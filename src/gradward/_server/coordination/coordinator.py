"""Opens, closes and computes a job's steps. It has no I/O, and reads the time from the job's clock."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch

from gradward._base.errors import QuorumError, RefusedError, WorkerNamedError
from gradward._base.text import listed
from gradward._core import MAX_WORKERS
from gradward._server.coordination.inbox import Upload
from gradward._server.coordination.job import Job
from gradward._server.training.learner import LossIncrease

_MOST_VOID_STEPS, _MOST_STEPS_TAKEN_BACK = 10, 100  # In a row.


@dataclass(frozen=True)
class ClosedStep:
    """The complete uploads of a step, and the job's members at the moment that it closed."""

    uploads: Mapping[str, Upload]
    joined: tuple[str, ...]
    evicted: frozenset[str]


class Wait(NamedTuple):
    """How long the open step stays open, and whether it has missed its quorum."""

    seconds: float | None  # 0 closes it now. None is not before some worker acts.
    lacks_quorum: bool = False

    @classmethod
    def for_quorum(cls, seconds: float) -> Self:
        return cls(seconds) if seconds > 0 else cls(None, True)


class Collector(Protocol):
    """Decides whose gradients a step waits for, and turns them into one update."""

    diverged: bool = True  # Whether a step without an update is the model's fault, and not some worker's.

    def received(self) -> int:
        """The gradients, or the complete groups, that count toward the quorum."""

    def expects(self, name: str) -> bool:
        """Whether a gradient from that worker can count in this step."""

    def may_fetch(self, name: str, since: int) -> bool:
        """Whether a call that began in step `since` gets the model now."""

    def wait(self, left: float) -> Wait:
        """`left` is the seconds until the open step's deadline."""

    def shortage(self) -> str:
        """Why the step has no quorum, and the fix."""

    def aggregate(self, step: ClosedStep) -> tuple[torch.Tensor, torch.Tensor]:
        """The update, and the rows of buffers to combine. Raises `QuorumError` if there is no update."""

    def is_ready(self) -> bool:
        """Whether the open step can hand out the model."""
        return True

    def status(self) -> dict[str, Any]:
        return {}

    def on_call(self, name: str) -> None:
        """An admitted worker has called."""
        return

    def on_close(self) -> None:
        """The step is about to close."""
        return

    def on_computed(self) -> None:
        """The step has been computed. This runs on the thread that did it."""
        return

    def on_open(self) -> None:
        """The next step has opened."""
        return


class Coordinator:
    """Takes a job through its steps: `close_step` when `seconds_left` is 0, then `compute` and `open_step`.

    One thread calls everything but `compute`, which another may run.
    """

    def __init__(self, job: Job, collector: Collector) -> None:
        self.job, self.collector = job, collector
        self._void_steps = self._taken_back = 0

    @property
    def phase(self) -> object:
        """When this changes within a step, the calls that wait should look again."""
        return self.job.lacks_quorum, self.collector.is_ready()

    @property
    def trouble(self) -> str | None:
        """Why no step can close, if that is so."""
        return self.job.halt_reason or (self._why_no_quorum() if self.job.lacks_quorum else None)

    def join(self, name: str, address: str) -> None:
        """The worker wants to take part."""
        job = self.job
        joined, attendance = job.members.joined, job.attendance
        if name not in attendance.active:
            if (new := name not in joined) and len(joined) >= MAX_WORKERS:
                raise RefusedError(f"This job has had {MAX_WORKERS:,} workers. Reuse a name.", "full")
            joined += [name] * new
            # The log's readers learn of a new worker from this event, so that one is never rate-limited.
            log = job.log.always if new else job.log
            log("joined", f"Worker {name!r} joined from {address}.", name, address=address)
            attendance.active.add(name)
            job.members.left.discard(name)
        if job.opened_at is None:
            job.opened_at = job.clock()
        self.collector.on_call(name)

    def seconds_left(self) -> float | None:
        """Until the step closes: 0 is now, and None is not before some worker acts."""
        job = self.job
        if job.is_idle or job.opened_at is None:
            return None
        wait = self.collector.wait(job.opened_at + job.spec.deadline - job.clock())
        if wait.lacks_quorum and not job.lacks_quorum:
            job.lacks_quorum = True
            job.log("no_quorum", self._why_no_quorum(), present=self.collector.received(), quorum=job.quorum)
        return wait.seconds

    def close_step(self) -> ClosedStep:
        job = self.job
        self.collector.on_close()
        job.closing, uploads = True, job.inbox.close()
        if job.lacks_quorum:
            job.log("quorum", f"Step {job.step} has its quorum again.")
        for name in job.attendance.close(job.step, uploads):
            job.log("late", f"Step {job.step} closed without worker {name!r}.", name)
        return ClosedStep(uploads, tuple(job.members.joined), frozenset(job.members.evicted))

    def compute(self, step: ClosedStep) -> None:
        """Aggregate the gradients and update the model. Raises what must stop the job."""
        self._update(step)
        self.collector.on_computed()

    def open_step(self) -> None:
        job = self.job
        retained = job.next_retained()
        for name in sorted(retained - job.retained):
            job.log.always(
                "witness",
                f"Worker {name!r} is not barred, since the quorum needs it. It still gets the model, and its "
                "gradient still helps to outvote others. Add a worker in its place, and it is barred.",
                name,
            )
        job.retained = retained
        job.step, job.opened_at, job.quorum_at = job.membership.steps, job.clock(), None
        job.closing = job.lacks_quorum = False
        job.note_verdicts()
        for name in filter(job.bar, job.named):
            job.attendance.leave(name)
        job.attendance.open(job.step)
        self.collector.on_open()

    def status(self) -> dict[str, Any]:
        job, trouble = self.job, self.trouble
        states = {
            "waiting for room": job.unsaved,
            "failed": job.failure,
            "finished": job.finished,
            "no quorum": job.lacks_quorum,
            "stopped": trouble,
            "waiting for workers": job.starting,
        }
        return {
            "state": next((state for state, holds in states.items() if holds), "training"),
            "trouble": trouble or job.failure,
            "step": job.step,
            "steps": job.spec.steps,
            "received": self.collector.received(),
            "quorum": job.quorum,
            **self.collector.status(),
        }

    def _update(self, step: ClosedStep) -> None:
        job = self.job
        learner = job.learner
        try:
            update, buffers = self.collector.aggregate(step)
        except WorkerNamedError:
            self._note_step(False, None, None)
            return
        except QuorumError:
            self._void_steps += 1
            self._note_step(False, math.inf if self.collector.diverged else None, None)
            if self._void_steps >= _MOST_VOID_STEPS and self.collector.diverged:
                raise
            return
        self._void_steps = 0
        length = float(update.norm(dtype=torch.promote_types(update.dtype, torch.float32)))
        parts, idle = update.split(list(learner.schema.sizes.values())), learner.is_idle
        job.progress.note_reach(sum(len(part) for part in parts if part.count_nonzero()))
        try:
            increase = learner.apply(update, buffers)
        except Exception:  # The guard has counted the step, and what was learnt is about to be saved.
            self._note_step(True, length, None)
            raise
        del update, parts
        learner.take_snapshot()
        self._note_step(not idle and (increase is None or increase.kept > 0), length, job.membership.loss)
        if learner.loss is not None:
            job.membership.hear_validation(learner.loss)
        self._taken_back = self._taken_back + 1 if increase and not increase.kept else 0
        if increase is not None:
            self._report(increase)
        if job.progress.not_finite >= _MOST_VOID_STEPS and not learner.is_finite:
            raise QuorumError(f"Training has stopped at step {job.step}.")

    def _why_no_quorum(self) -> str:
        job = self.job
        shortage = self.collector.shortage()
        if not (suspects := sorted(job.named.keys() - job.proven)) or not job.enforces:
            return shortage
        return (
            f"{shortage} The quorum is not lowered for {listed(list(map(repr, suspects)))}, since a "
            "verdict without proof may be wrong: add a worker in its place, or run `gradward admin pardon`."
        )

    def _note_step(self, updated: bool, length: float | None, loss: float | None) -> None:
        job = self.job
        job.progress.note_step(updated, length, loss)
        job.progress.note_validation(job.learner.loss)

    def _report(self, increase: LossIncrease) -> None:
        job = self.job
        harm = f"would have raised the validation loss from {increase.before:.4g} to {increase.after:.4g}"
        data = {"before": increase.before, "after": increase.after}
        if increase.kept:
            message = f"Step {job.step} was cut to 1/{1 / increase.kept:.0f} of its length: whole, it {harm}."
            job.log("step_shortened", message, **data, kept=increase.kept)
            return
        message = f"Step {job.step} was taken back: it {harm}. If this goes on, look at the learning rate."
        job.log.always("step_rejected", message, **data)
        if self._taken_back >= _MOST_STEPS_TAKEN_BACK:
            raise QuorumError(
                f"The job makes no progress: {self._taken_back} steps in a row were taken back, and the last "
                f"{harm}. Look at the learning rate, and at whether the validation data are like the "
                "workers'. With guard.max_rise = inf, no step is taken back."
            )
