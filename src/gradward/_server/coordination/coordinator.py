"""Opens and closes the steps. It has no I/O, and reads the time from the clock that it is given.

One thread calls everything but `compute`, which another may run between `close_step` and `open_step`.
"""

import math
import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradward._base.errors import QuorumError, RefusedError, WorkerNamedError
from gradward._base.text import listed, plural
from gradward._core.aggregation.rule import MAX_WORKERS, Rule
from gradward._core.guard.changing import ChangingGuard
from gradward._server.coordination.inbox import Inbox, Upload
from gradward._server.coordination.members import Attendance, Members
from gradward._server.protocol.job_spec import JobSpec
from gradward._server.protocol.limits import Clock, RateLimitedLogger
from gradward._server.training.learner import Learner, LossIncrease
from gradward._server.training.progress import Failure, Progress

_MOST_VOID_STEPS, _MOST_STEPS_TAKEN_BACK = 10, 100  # In a row.


@dataclass(frozen=True)
class ClosedStep:
    """A closed step."""

    uploads: Mapping[str, Upload]
    seats: tuple[str, ...]
    evicted: frozenset[str]


class Coordinator:
    def __init__(
        self,
        spec: JobSpec,
        rule: Rule,
        learner: Learner,
        guard: ChangingGuard,
        members: Members,
        clock: Clock,
    ) -> None:
        self.spec, self.learner, self.guard, self.members, self.clock = spec, learner, guard, members, clock
        self._rule = rule
        self.run = secrets.token_hex(16)  # New at each start, since steps repeat after a restart.
        self.step = self._first_step = guard.steps
        self.log = RateLimitedLogger(guard.tell, lambda: self.step, clock)
        self.inbox, self.attendance = self._new_inbox(), Attendance()
        self.closing = self.lacks_quorum = False
        self._opened: float | None = None  # The first step's time counts from the first worker's call.
        self._quorate: float | None = None
        if learner.auditor:
            guard.amend = learner.auditor.amended
        self._void_steps = self._taken_back = 0
        self.progress = Progress(learner.digest(), self.step)
        self.progress.note_validation(learner.loss)
        self.failure: str | None = None  # Why the job has ended badly.
        self.unsaved: str | None = None  # Why it cannot end yet.
        self.named: dict[str, str] = {}
        self.retained: set[str] = set()  # Named, and not barred, since a quorum needs them.
        self._proven: set[str] = set()
        self._action = guard.summary()["action"]
        self._bars = self._action != "watch"
        self.note_verdicts()

    @property
    def finished(self) -> bool:
        return self.step >= self.spec.steps

    @property
    def quorum(self) -> int:
        """Proof against a worker spends one of the f, until it is replaced. A mere verdict may be wrong."""
        spec = self.spec
        if not self._proven or not self._bars:
            return spec.quorum
        size = spec.group_size or 1
        missing = spec.planned // size - len(self.attendance.active) // size
        return max(spec.quorum - max(min(len(self._proven), spec.f, missing), 0), self._rule.needs(0))

    @property
    def least_workers(self) -> int:
        return self.quorum * (self.spec.group_size or 1)

    @property
    def phase(self) -> object:
        """When this changes within a step, the calls that wait should look again."""
        return self.lacks_quorum

    @property
    def trouble(self) -> str | None:
        """Why no step can close, if that is so."""
        if self.unsaved is not None:
            return self.unsaved
        if self._action == "stop" and (named := self.named.keys() - self.members.evicted.keys()):
            return (
                f"Training has stopped, since worker {min(named)!r} was named. It goes on when an operator "
                "has evicted or pardoned that worker."
            )
        return self._starvation() if self.lacks_quorum else None

    def bar(self, name: str) -> str | None:
        if name in self.members.evicted:
            return "an operator evicted it."
        return self.named.get(name) if self._bars and name not in self.retained else None

    @property
    def stragglers(self) -> list[str]:
        """Those that may still call for the model."""
        return [name for name in self.members.joined if name not in self.members.left and not self.bar(name)]

    def note_verdicts(self) -> None:
        """The reason is left out, since the worker hears this: it would teach an attacker the limits."""
        named = self.guard.named.items()
        self.named = {str(name): f"it was named at step {verdict.step}." for name, verdict in named}
        self.retained &= self.named.keys()
        self._proven = self._proven_names()

    def next_retained(self) -> set[str]:
        """The named workers that a quorum cannot do without. One that has been barred stays so.

        Barring them would stop the job, and a lower quorum would hand it to whoever had them named wrongly.
        """
        if not self._bars or not (named := list(map(str, self.guard.named))):
            return set()
        proven, attendance = self._proven_names(), self.attendance
        unbarred = [name for name in named if name in self.retained or name not in self.named]
        kept = [name for name in unbarred if name not in proven and name not in self.members.evicted]
        senders = (attendance.active & attendance.last_step.keys()) - (set(named) - set(kept))
        for name in list(kept):
            if self._suffice(senders - {name}):
                senders.discard(name)
                kept.remove(name)
        return set(kept)

    def resume(self, progress: Mapping[str, Any] | None, retained: Iterable[str]) -> None:
        self.retained = self.named.keys() & retained
        if progress is not None:
            self.progress = Progress.restored(progress)
        elif (first := self.learner.first_loss) is not None:  # Version 1 keeps only that of the job's course.
            self.progress.validation.first = [first]
        self.progress.note_validation(self.learner.loss)

    def assess(self) -> Failure | None:
        """What is wrong with the model, if the job ends now. No step may be computed meanwhile."""
        if not self.learner.is_finite:
            return Failure(True, "its weights are not finite")
        if (failure := self.progress.divergence()) or self.guard.steps < self.spec.steps:
            return failure
        return self.progress.standstill(self.learner.digest(), self.guard.stuck)

    def hear(self, name: str, address: str) -> None:
        """The worker wants to take part."""
        seats, attendance = self.members.joined, self.attendance
        if name not in attendance.active:
            if (new := name not in seats) and len(seats) >= MAX_WORKERS:
                raise RefusedError(f"This job has had {MAX_WORKERS:,} workers. Reuse a name.", "full")
            seats += [name] * new
            # The log's readers learn a new seat from this event, so that one is never held back.
            tell = self.log.always if new else self.log
            tell("joined", f"Worker {name!r} joined from {address}.", name, address=address)
            attendance.active.add(name)
            self.members.left.discard(name)
        if self._opened is None:
            self._opened = self.clock()
        self._await(name)

    def expects(self, name: str) -> bool:
        """Whether a row from that worker can count in this step."""
        return True

    def dismiss(self, name: str) -> None:
        """Neither count the worker's row, nor wait for one."""
        self.attendance.leave(name)
        self.inbox.drop(name)

    def may_fetch(self, name: str, since: int) -> bool:
        """Whether a call that began in step `since` gets the model now.

        A worker that comes in the middle of a step would be late again, so it starts with the next one.
        """
        if self.closing or name in self.inbox.whole:
            return False
        return self.finished or since < self.step or name in self.attendance.awaited or self.lacks_quorum

    def seconds_left(self) -> float | None:
        """Until the step closes: 0 is now, and None is not before some worker acts."""
        if self._is_idle() or self._opened is None:
            return None
        left, awaited = self._opened + self.spec.deadline - self.clock(), self.attendance.awaited
        if self._received < self.quorum:
            self._quorate = None
            return self._starve(left)
        until_closing = self._until_closing(left)
        if self._starting and len(awaited) + self._barred < self.spec.planned:
            return max(left, 0)
        return 0 if awaited <= self.inbox.whole.keys() else until_closing

    def _is_idle(self) -> bool:
        return self.closing or self.finished or bool(self.trouble and not self.lacks_quorum)

    def _starve(self, left: float) -> float | None:
        if left <= 0 and not self.lacks_quorum:
            self.lacks_quorum = True
            self.log("no_quorum", self._starvation(), present=self._received, quorum=self.quorum)
        return left if left > 0 else None

    def _until_closing(self, left: float) -> float:
        """For a step that has its quorum."""
        now, grace = self.clock(), self.spec.grace
        if self._quorate is None:
            self._quorate = now
        return max(left if grace is None else min(left, self._quorate + grace - now), 0)

    def _starvation(self) -> str:
        if not (suspects := sorted(self.named.keys() - self._proven)) or not self._bars:
            return self._shortage()
        return (
            f"{self._shortage()} The quorum is not lowered for {listed(list(map(repr, suspects)))}, since a "
            "verdict without proof may be wrong: add a worker in its place, or run `gradward admin pardon`."
        )

    def _shortage(self) -> str:
        return (
            f"No quorum at step {self.step}: {plural(len(self.inbox.whole), 'gradient')} came within "
            f"{self.spec.deadline:g} s, and {self.quorum} are needed. No update is made until they are "
            "there. Start or repair workers, or raise the deadline."
        )

    def close_step(self) -> ClosedStep:
        self.closing, uploads = True, self.inbox.seal()
        if self.lacks_quorum:
            self.log("quorum", f"Step {self.step} has its quorum again.")
        for name in self.attendance.close(self.step, uploads):
            self.log("late", f"Step {self.step} closed without worker {name!r}.", name)
        return ClosedStep(uploads, tuple(self.members.joined), frozenset(self.members.evicted))

    def compute(self, batch: ClosedStep) -> None:
        """Judge the rows and update the model. Raises what must stop the job."""
        learner = self.learner
        try:
            update, buffers = self._judge(batch)
        except WorkerNamedError:
            self._note_step(False, None, None)
            return
        except QuorumError:
            self._void_steps += 1
            self._note_step(False, math.inf if self._has_diverged else None, None)
            if self._void_steps >= _MOST_VOID_STEPS and self._has_diverged:
                raise
            return
        self._void_steps = 0
        length = float(update.norm(dtype=torch.promote_types(update.dtype, torch.float32)))
        parts, idle = update.split(list(learner.schema.sizes.values())), learner.is_idle
        self.progress.note_reach(sum(len(part) for part in parts if part.count_nonzero()))
        try:
            increase = learner.apply(update, buffers)
        except Exception:  # The guard has counted the step, and what was learnt is about to be saved.
            self._note_step(True, length, None)
            raise
        del update, parts
        learner.take_snapshot()
        self._note_step(not idle and (increase is None or increase.kept > 0), length, self.guard.loss)
        if learner.loss is not None:
            self.guard.observe(learner.loss)
        self._taken_back = self._taken_back + 1 if increase and not increase.kept else 0
        if increase is not None:
            self._tell_of(increase)
        if self.progress.not_finite >= _MOST_VOID_STEPS and not learner.is_finite:
            raise QuorumError(f"Training has stopped at step {self.step}.")

    def open_step(self) -> None:
        retained = self.next_retained()
        for name in sorted(retained - self.retained):
            self.log.always(
                "witness",
                f"Worker {name!r} is not barred, since the quorum needs it. It still gets the model, and its "
                "gradient still helps to outvote others. Add a worker in its place, and it is barred.",
                name,
            )
        self.retained = retained
        self.step, self._opened, self._quorate = self.guard.steps, self.clock(), None
        self.closing = self.lacks_quorum = False
        self.note_verdicts()
        for name in filter(self.bar, self.named):
            self.attendance.leave(name)
        self.attendance.open(self.step)

    def status(self) -> dict[str, Any]:
        state = (
            "waiting for room"
            if self.unsaved
            else "failed"
            if self.failure
            else "finished"
            if self.finished
            else "no quorum"
            if self.lacks_quorum
            else "stopped"
            if self.trouble
            else "training"
        )
        return {
            "state": "waiting for workers" if self._starting and state == "training" else state,
            "trouble": self.trouble or self.failure,
            "step": self.step,
            "steps": self.spec.steps,
            "received": self._received,
            "quorum": self.quorum,
        }

    @property
    def _starting(self) -> bool:
        return self.step == self._first_step

    @property
    def _has_diverged(self) -> bool:
        """Whether a step that made no update is the model's fault, rather than some worker's."""
        return True

    @property
    def _barred(self) -> int:
        return sum(self.bar(name) is not None for name in self.members.joined)

    @property
    def _received(self) -> int:
        return len(self.inbox.whole)

    def _proven_names(self) -> set[str]:
        return {verdict["worker"] for verdict in self.guard.verdicts() if verdict["proven"]}

    def _suffice(self, names: Collection[str]) -> bool:
        """Whether those workers make a quorum, in which no f of them hold half of the weight."""
        weights = sorted((self.spec.weights.get(name, 0) for name in names), reverse=True)
        outweighed = self.spec.weights and 2 * sum(weights[: self.spec.f]) >= sum(weights)
        return len(names) >= self.least_workers and not outweighed

    def _note_step(self, updated: bool, length: float | None, loss: float | None) -> None:
        self.progress.note_step(updated, length, loss)
        self.progress.note_validation(self.learner.loss)

    def _tell_of(self, increase: LossIncrease) -> None:
        harm = f"would have raised the validation loss from {increase.before:.4g} to {increase.after:.4g}"
        data = {"before": increase.before, "after": increase.after}
        if increase.kept:
            message = (
                f"Step {self.step} was cut to 1/{1 / increase.kept:.0f} of its length: whole, it {harm}."
            )
            self.log("step_shortened", message, **data, kept=increase.kept)
            return
        message = f"Step {self.step} was taken back: it {harm}. If this goes on, look at the learning rate."
        self.log.always("step_rejected", message, **data)
        if self._taken_back >= _MOST_STEPS_TAKEN_BACK:
            raise QuorumError(
                f"The job makes no progress: {self._taken_back} steps in a row were taken back, and the last "
                f"{harm}. Look at the learning rate, and at whether the validation data are like the "
                "workers'. With guard.max_rise = inf, no step is taken back."
            )

    def _new_inbox(self) -> Inbox:
        schema = self.learner.schema
        width = sum(schema.sizes.values())
        return Inbox(schema.dtype, width, schema.nbytes("buffer"), self.spec.planned)

    def _await(self, name: str) -> None:
        if not self.closing and (self._starting or len(self.attendance.awaited) < self.quorum):
            self.attendance.awaited.add(name)

    def _judge(self, batch: ClosedStep) -> tuple[torch.Tensor, torch.Tensor]:
        """The update, and the buffers that have a say."""
        learner, rows, slots = self.learner, self.inbox.rows, {n: up.slot for n, up in batch.uploads.items()}
        update = self.guard.step(
            batch.seats,
            rows,
            slots,
            retired=batch.evicted,
            losses={name: up.loss for name, up in batch.uploads.items() if up.loss is not None},
            rate=learner.rate,
            reference=self._reference(rows, slots.values()) if self._rule.needs_reference else None,
            prove=learner.auditor.audit if learner.auditor else None,
        )
        # The named keep their say in the median, or a wrong verdict could leave the honest in a minority.
        liars = self._proven_names() if self._bars else ()
        return update, self.inbox.buffers[[at for name, at in sorted(slots.items()) if name not in liars]]

    def _reference(self, rows: torch.Tensor, slots: Iterable[int]) -> torch.Tensor:
        reference = self.learner.reference()
        if self.spec.local_steps == 1 or not (length := float(reference.norm(dtype=torch.float64))):
            return reference
        # Rows are then changes of the weights, whose size only the workers know.
        lengths = [float(rows[slot].norm(dtype=torch.float64)) for slot in slots]
        typical = float(torch.tensor(lengths, dtype=torch.float64).sort().values[(len(lengths) - 1) // 2])
        return (reference * (typical / length)).nan_to_num_(0.0, 0.0, 0.0)
