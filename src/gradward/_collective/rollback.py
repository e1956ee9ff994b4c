"""Takes snapshots as the job goes, and returns to one when a worker is named.

Every decision rests on what all ranks know alike, so they need not talk. A suspect's rows are left out, which
means that the harm is done before the suspicion, and the way back has to be longer than that.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from gradward._aggregation.aggregate import listed
from gradward._collective.snapshots import Snapshot
from gradward._events import Verdict
from gradward._guard.engine import Engine, Outcome
from gradward._guard.monitor import Monitor

_MARGIN = 100  # Twice what the detector's slowest average remembers.
_ACCIDENTS = ("overflow", "weights")


@dataclass
class _Return:
    snapshot: Snapshot
    verdicts: list[Verdict]
    complete: bool
    done: bool = False


def wanted_step(since: int, step: int) -> int:
    """The longer a suspect took to be named, the quieter it was, and the longer it may have gone unseen."""
    return since - _MARGIN - (step - since)


class Rollback:
    def __init__(self, module: nn.Module, optimizers: Sequence[Optimizer], keep: int, every: int) -> None:
        self._module, self._optimizers, self._keep, self._every = module, optimizers, keep, every
        self._snapshots: list[Snapshot] = []
        self._due: int | None = None
        self._return: _Return | None = None

    def forget(self) -> None:
        self._snapshots, self._due, self._return = [], None, None

    def plan(self, engine: Engine, monitor: Monitor, outcome: Outcome, absent: bool) -> None:
        """After each judged step. The optimizer's hooks then act on it."""
        step, self._due = engine.steps - 1, None
        if self._return is not None and self._return.done:
            self._return = None
        if verdicts := [each for each in engine.roster.verdicts.values() if _calls_for_it(each, step)]:
            self._plan_return(engine, monitor, verdicts, step)
        if absent:  # This rank takes the others' weights when Join ends.
            self._return = None
        ripe = not self._snapshots or step - self._snapshots[-1].step >= self._every
        if ripe and outcome.present.all() and self._return is None and self._make_room(engine, step):
            self._due = step

    def before_update(self) -> None:
        if self._due is not None:
            self._snapshots.append(Snapshot(self._due, self._module, self._optimizers))
            self._due = None

    def after_update(self, engine: Engine) -> None:
        """Once for each optimizer that steps, since a later one would otherwise step from the snapshot."""
        if (way := self._return) is None:
            return
        way.snapshot.restore(self._module, self._optimizers)
        if not way.done:
            way.done, to_step, step = True, way.snapshot.step, engine.steps - 1
            message = (
                f"At step {step}, the model and the optimizer were rolled back to step {to_step}, from "
                f"before worker {_spell(way.verdicts)} was suspect."
            ) + (not way.complete) * " No older snapshot is kept, and a quiet attack may have begun earlier."
            data = {"to_step": to_step, "complete": way.complete}
            engine.roster.tell("rolled_back", step, message, _positions(engine, way.verdicts), data)

    def _plan_return(self, engine: Engine, monitor: Monitor, verdicts: list[Verdict], step: int) -> None:
        oldest = self._snapshots[0].step if self._snapshots else step + 1
        if beyond := [each for each in verdicts if each.since < oldest]:
            message = (
                f"At step {step}, no snapshot is from before worker {_spell(beyond)} was suspect, so its "
                "updates stay in the model. Resume from guard.last_clean_checkpoint()."
            )
            engine.roster.tell("no_snapshot", step, message, _positions(engine, beyond))
        if not (verdicts := [each for each in verdicts if each not in beyond]):
            return
        wanted = max(min(wanted_step(each.since, step) for each in verdicts), 0)
        self._snapshots = self._up_to(wanted)
        snapshot = self._snapshots[-1]
        waiting = [] if self._return is None else self._return.verdicts
        self._return = _Return(snapshot, waiting + verdicts, snapshot.step <= wanted)
        monitor.way_back.roll_back(snapshot.step, verdicts)
        monitor.vitals.forgive()

    def _up_to(self, step: int) -> list[Snapshot]:
        """Those from no later than `step`, or else the oldest."""
        return [each for each in self._snapshots if each.step <= step] or self._snapshots[:1]

    def _make_room(self, engine: Engine, step: int) -> bool:
        """Drop the oldest snapshot, unless a present suspect's verdict would need it."""
        if len(self._snapshots) < self._keep:
            return True
        case = engine.detector.case
        suspect_since = case.since[(case.until > step) & ~engine.named]
        needed = self._up_to(wanted_step(int(suspect_since.min()), step))[-1] if len(suspect_since) else None
        if (spare := next((each for each in self._snapshots if each is not needed), None)) is not None:
            self._snapshots.remove(spare)
        return spare is not None


def _calls_for_it(verdict: Verdict, step: int) -> bool:
    """A row that is not finite never counted, so out of the blue it leaves nothing to undo."""
    return verdict.step == step and verdict.since < step and verdict.kind not in _ACCIDENTS


def _spell(verdicts: Sequence[Verdict]) -> str:
    return listed([repr(each.worker) for each in verdicts])


def _positions(engine: Engine, verdicts: Sequence[Verdict]) -> list[int]:
    return [engine.settings.workers.index(each.worker) for each in verdicts]
