"""The state of a running job: its open step, which workers are barred, and the quorum that follows."""

import secrets
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from gradward._core import Summary
from gradward._server.coordination.inbox import Inbox
from gradward._server.coordination.members import Attendance, Members
from gradward._server.membership import Membership
from gradward._server.protocol.job_spec import COMPARABLE_GROUPS, JobSpec
from gradward._server.protocol.rate_limits import Clock, RateLimitedLogger
from gradward._server.training.learner import Learner
from gradward._server.training.progress import Failure, Progress


class ServerGuard(Protocol):
    """A membership, with what one kind of job adds to its summary and its saved state."""

    membership: Membership

    def summary(self) -> Summary: ...
    def pardon(self, worker: str) -> None: ...
    def state_dict(self, checkpoint: Path | None = None) -> dict[str, Any]: ...
    def resume(self, saved: Mapping[str, Any] | None, verdicts: Iterable[Mapping[str, Any]]) -> None: ...
    def close(self) -> None: ...


class Job:
    """The state of a running job, which the coordinator advances and the request handlers read.

    A worker that the guard names is barred, unless it is retained because the quorum needs it.
    """

    def __init__(
        self,
        spec: JobSpec,
        learner: Learner,
        guard: ServerGuard,
        members: Members,
        inbox: Inbox,
        clock: Clock,
    ) -> None:
        self.spec, self.learner, self.guard, self.membership = spec, learner, guard, guard.membership
        self.rule, self._action = self.membership.settings.rule, self.membership.settings.action
        self.members, self.attendance, self.inbox, self.clock = members, Attendance(), inbox, clock
        self.run = secrets.token_hex(16)  # New at each start, since steps repeat after a restart.
        self.step = self._first_step = self.membership.steps
        self.log = RateLimitedLogger(self.membership.emit, lambda: self.step, clock)
        self.closing = self.lacks_quorum = False
        self.opened_at: float | None = None  # The first step's time counts from the first worker's call.
        self.quorum_at: float | None = None  # When the open step reached its quorum.
        self.progress = Progress(learner.digest(), self.step)
        self.progress.note_validation(learner.loss)
        self.failure: str | None = None  # Why the job has ended badly.
        self.unsaved: str | None = None  # Why it cannot end yet.
        self.named: dict[str, str] = {}  # Each with what that worker is told.
        self.proven: set[str] = set()
        self.retained: set[str] = set()
        self.enforces = self._action != "watch"
        self.note_verdicts()

    @property
    def finished(self) -> bool:
        return self.step >= self.spec.steps

    @property
    def starting(self) -> bool:
        return self.step == self._first_step

    @property
    def quorum(self) -> int:
        """A worker proven bad lowers it by one, up to f, until replaced. Other verdicts may be wrong."""
        spec = self.spec
        if not self.proven or not self.enforces:
            return spec.quorum
        size = spec.group_size or 1
        missing = spec.planned // size - len(self.attendance.active) // size
        return max(spec.quorum - max(min(len(self.proven), spec.f, missing), 0), self.rule.needs(0))

    @property
    def least_workers(self) -> int:
        return self.quorum * (self.spec.group_size or 1)

    @property
    def halt_reason(self) -> str | None:
        """Why the job waits for an operator, if it does."""
        if self.unsaved is not None:
            return self.unsaved
        if self._action == "stop" and (named := self.named.keys() - self.members.evicted.keys()):
            return (
                f"Training has stopped, since worker {min(named)!r} was named. It goes on when an operator "
                "has evicted or pardoned that worker."
            )
        return None

    @property
    def is_idle(self) -> bool:
        """Whether no step is waiting for gradients."""
        return self.closing or self.finished or bool(self.halt_reason and not self.lacks_quorum)

    @property
    def stragglers(self) -> list[str]:
        """The workers that may still call for the model."""
        return [name for name in self.members.joined if name not in self.members.left and not self.bar(name)]

    def bar(self, name: str) -> str | None:
        """Why that worker is barred, or None if it is not."""
        if name in self.members.evicted:
            return "an operator evicted it."
        return self.named.get(name) if self.enforces and name not in self.retained else None

    def dismiss(self, name: str) -> None:
        """Neither count the worker's gradient, nor wait for one."""
        self.attendance.leave(name)
        self.inbox.drop(name)

    def awaits_first_calls(self, present: int) -> bool:
        """Whether this is the run's first step, and some planned workers have yet to call."""
        barred = sum(self.bar(name) is not None for name in self.members.joined)
        return self.starting and present + barred < self.spec.planned

    def within_grace(self, left: float) -> float:
        """`left` seconds, cut to the rest of the grace period, which starts when the step has its quorum."""
        now, grace = self.clock(), self.spec.grace
        if self.quorum_at is None:
            self.quorum_at = now
        return max(left if grace is None else min(left, self.quorum_at + grace - now), 0)

    def note_verdicts(self) -> None:
        """Copy the guard's verdicts. A worker is not told the reason, which would guide an attacker."""
        named = self.membership.named.items()
        self.named = {str(name): f"it was named at step {verdict.step}." for name, verdict in named}
        self.retained &= self.named.keys()
        self.proven = self.membership.proven

    def next_retained(self) -> set[str]:
        """The named workers that a quorum cannot do without. One that has been barred stays so.

        Barring them would stop the job, and a lower quorum would hand it to whoever had them named wrongly.
        """
        if not self.enforces or not (named := list(map(str, self.membership.named))):
            return set()
        proven, attendance = self.membership.proven, self.attendance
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
        elif (first := self.learner.first_loss) is not None:  # A checkpoint of version 1 has only this.
            self.progress.validation.first = [first]
        self.progress.note_validation(self.learner.loss)

    def assess(self) -> Failure | None:
        """What is wrong with the model, if the job ends now. No step may be computed meanwhile."""
        if not self.learner.is_finite:
            return Failure(True, "its weights are not finite")
        if (failure := self.progress.divergence()) or self.membership.steps < self.spec.steps:
            return failure
        return self.progress.standstill(self.learner.digest(), self.membership.stuck)

    def reference_gradient(self, rows: torch.Tensor, slots: Iterable[int]) -> torch.Tensor | None:
        """The gradient on the server's trusted data, if the rule needs it."""
        if not self.rule.needs_reference:
            return None
        reference = self.learner.reference()
        if self.spec.local_steps == 1 or not (length := float(reference.norm(dtype=torch.float64))):
            return reference
        # With local steps the workers send changes of the weights, whose size only they know.
        lengths = [float(rows[slot].norm(dtype=torch.float64)) for slot in slots]
        typical = float(torch.tensor(lengths, dtype=torch.float64).sort().values[(len(lengths) - 1) // 2])
        return (reference * (typical / length)).nan_to_num_(0.0, 0.0, 0.0)

    def _suffice(self, names: Collection[str]) -> bool:
        """Whether those workers make a quorum, in which no f of them hold half of the weight.

        A verdict may be wrong, so none takes a masked job below the groups that can outvote a bad one.
        """
        spec = self.spec
        weights = sorted((spec.weights.get(name, 0) for name in names), reverse=True)
        outweighed = spec.weights and 2 * sum(weights[: spec.f]) >= sum(weights)
        too_few_groups = len(names) < COMPARABLE_GROUPS * spec.group_size <= spec.planned
        return len(names) >= self.least_workers and not outweighed and not too_few_groups
