"""Opens and closes the steps. It has no I/O, and reads the time from the clock that it is given.

One thread calls everything but `compute`, which another may run between `close_step` and `open_step`.
"""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradward._aggregation.rule import MAX_WORKERS, Rule
from gradward._errors import QuorumError, RefusedError, WorkerNamedError
from gradward._guard.changing import ChangingGuard
from gradward._protocol.attendance import Attendance
from gradward._protocol.inbox import Inbox, Upload
from gradward._protocol.learner import Learner
from gradward._protocol.limits import Clock, Crier
from gradward._protocol.members import Members
from gradward._protocol.terms import Terms
from gradward._text import plural

_MOST_VOID_STEPS = 10


@dataclass(frozen=True)
class Batch:
    """A closed step."""

    uploads: Mapping[str, Upload]
    seats: tuple[str, ...]
    evicted: frozenset[str]


class Coordinator:
    def __init__(
        self, terms: Terms, rule: Rule, learner: Learner, guard: ChangingGuard, members: Members, clock: Clock
    ) -> None:
        self.terms, self.learner, self.guard, self.members, self.clock = terms, learner, guard, members, clock
        self._rule = rule
        self.run = secrets.token_hex(16)  # New at each start, since steps repeat after a restart.
        self.step = self._first_step = guard.steps
        self.cry = Crier(guard.tell, lambda: self.step, clock)
        self.inbox, self.attendance = self._new_inbox(), Attendance()
        self.closing = self.starved = False
        self._opened: float | None = None  # The first step's time counts from the first worker's call.
        self._quorate: float | None = None
        if learner.auditor:
            guard.amend = learner.auditor.amended
        self._void_steps = 0
        self.named: dict[str, str] = {}
        self._action = guard.summary()["action"]
        self._bars = self._action != "watch"
        self.note_verdicts()

    @property
    def finished(self) -> bool:
        return self.step >= self.terms.steps

    @property
    def quorum(self) -> int:
        """A named worker stands for one of the f until another has taken its place."""
        terms = self.terms
        if not self.named or not self._bars:
            return terms.quorum
        size = terms.group_size or 1
        missing = terms.planned // size - len(self.attendance.active) // size
        return max(terms.quorum - max(min(len(self.named), terms.f, missing), 0), self._rule.needs(0))

    @property
    def least_workers(self) -> int:
        return self.quorum * (self.terms.group_size or 1)

    @property
    def phase(self) -> object:
        """When this changes within a step, the calls that wait should look again."""
        return self.starved

    @property
    def trouble(self) -> str | None:
        """Why no step can close, if that is so."""
        if self._action == "stop" and (named := self.named.keys() - self.members.evicted.keys()):
            return (
                f"Training has stopped, since worker {min(named)!r} was named. It goes on when an operator "
                "has evicted or pardoned that worker."
            )
        return self._shortage() if self.starved else None

    def bar(self, name: str) -> str | None:
        if name in self.members.evicted:
            return "an operator evicted it."
        return self.named.get(name) if self._bars else None

    @property
    def stragglers(self) -> list[str]:
        """Those that may still call for the model."""
        return [name for name in self.members.seats if name not in self.members.left and not self.bar(name)]

    def note_verdicts(self) -> None:
        """The reason is left out, since the worker hears this: it would teach an attacker the limits."""
        named = self.guard.named.items()
        self.named = {str(name): f"it was named at step {verdict.step}." for name, verdict in named}

    def hear(self, name: str, address: str) -> None:
        """The worker wants to take part."""
        seats, attendance = self.members.seats, self.attendance
        if name not in attendance.active:
            if (new := name not in seats) and len(seats) >= MAX_WORKERS:
                raise RefusedError(f"This job has had {MAX_WORKERS:,} workers. Reuse a name.", "full")
            seats += [name] * new
            # The log's readers learn a new seat from this event, so that one is never held back.
            tell = self.cry.always if new else self.cry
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
        return self.finished or since < self.step or name in self.attendance.awaited or self.starved

    def seconds_left(self) -> float | None:
        """Until the step closes: 0 is now, and None is not before some worker acts."""
        if self._is_idle() or self._opened is None:
            return None
        left, awaited = self._opened + self.terms.deadline - self.clock(), self.attendance.awaited
        if self._received < self.quorum:
            self._quorate = None
            return self._starve(left)
        until_closing = self._until_closing(left)
        if self._starting and len(awaited) + self._barred < self.terms.planned:
            return max(left, 0)
        return 0 if awaited <= self.inbox.whole.keys() else until_closing

    def _is_idle(self) -> bool:
        return self.closing or self.finished or bool(self.trouble and not self.starved)

    def _starve(self, left: float) -> float | None:
        if left <= 0 and not self.starved:
            self.starved = True
            self.cry("no_quorum", self._shortage(), present=self._received, quorum=self.quorum)
        return left if left > 0 else None

    def _until_closing(self, left: float) -> float:
        """For a step that has its quorum."""
        now, grace = self.clock(), self.terms.grace
        if self._quorate is None:
            self._quorate = now
        return max(left if grace is None else min(left, self._quorate + grace - now), 0)

    def _shortage(self) -> str:
        return (
            f"No quorum at step {self.step}: {plural(len(self.inbox.whole), 'gradient')} came within "
            f"{self.terms.deadline:g} s, and {self.quorum} are needed. No update is made until they are "
            "there. Start or repair workers, or raise the deadline."
        )

    def close_step(self) -> Batch:
        self.closing, uploads = True, self.inbox.seal()
        if self.starved:
            self.cry("quorum", f"Step {self.step} has its quorum again.")
        for name in self.attendance.close(self.step, uploads):
            self.cry("late", f"Step {self.step} closed without worker {name!r}.", name)
        return Batch(uploads, tuple(self.members.seats), frozenset(self.members.evicted))

    def compute(self, batch: Batch) -> None:
        """Judge the rows and update the model. Raises what must stop the job."""
        learner = self.learner
        try:
            update, buffers = self._judge(batch)
        except WorkerNamedError:
            return
        except QuorumError:
            # If a minority caused it, they have been named. Otherwise the model has diverged.
            self._void_steps += 1
            if self._void_steps >= _MOST_VOID_STEPS and self._has_diverged:
                raise
            return
        self._void_steps = 0
        damage = learner.apply(update, buffers)
        del update
        learner.take_snapshot()
        if damage is not None:
            self.cry.always(
                "step_rejected",
                f"Step {self.step} was taken back: it would have raised the validation loss from "
                f"{damage.before:.4g} to {damage.after:.4g}. If this goes on, look at the learning rate.",
                before=damage.before,
                after=damage.after,
            )
        if learner.loss is not None:
            self.guard.observe(learner.loss)

    def open_step(self) -> None:
        self.step, self._opened, self._quorate = self.guard.steps, self.clock(), None
        self.closing = self.starved = False
        self.note_verdicts()
        for name in filter(self.bar, self.named):
            self.attendance.leave(name)
        self.attendance.open(self.step)

    def status(self) -> dict[str, Any]:
        state = (
            "finished"
            if self.finished
            else "no quorum"
            if self.starved
            else "stopped"
            if self.trouble
            else "training"
        )
        return {
            "state": "waiting for workers" if self._starting and state == "training" else state,
            "trouble": self.trouble,
            "step": self.step,
            "steps": self.terms.steps,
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
        return sum(self.bar(name) is not None for name in self.members.seats)

    @property
    def _received(self) -> int:
        return len(self.inbox.whole)

    def _new_inbox(self) -> Inbox:
        blueprint = self.learner.blueprint
        width = sum(blueprint.sizes.values())
        return Inbox(blueprint.dtype, width, blueprint.nbytes("buffer"), self.terms.planned)

    def _await(self, name: str) -> None:
        if not self.closing and (self._starting or len(self.attendance.awaited) < self.quorum):
            self.attendance.awaited.add(name)

    def _judge(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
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
        named = self.guard.named if self._bars else ()
        return update, self.inbox.buffers[[at for name, at in slots.items() if name not in named]]

    def _reference(self, rows: torch.Tensor, slots: Iterable[int]) -> torch.Tensor:
        reference = self.learner.reference()
        if self.terms.local_steps == 1 or not (length := float(reference.norm(dtype=torch.float64))):
            return reference
        # Rows are then changes of the weights, whose size only the workers know.
        lengths = [float(rows[slot].norm(dtype=torch.float64)) for slot in slots]
        typical = float(torch.tensor(lengths, dtype=torch.float64).sort().values[(len(lengths) - 1) // 2])
        return (reference * (typical / length)).nan_to_num_(0.0, 0.0, 0.0)
