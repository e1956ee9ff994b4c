"""What a guard observes and records, apart from its decisions."""

import secrets
import socket
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from gradward._base.errors import GradwardError
from gradward._base.events import Event, Worker
from gradward._base.version import __version__
from gradward._core.arrays import Flags, Floats, to_device
from gradward._core.guard import statistics
from gradward._core.guard.budgets import Budgets
from gradward._core.guard.checkpoint_history import CheckpointHistory
from gradward._core.guard.engine import Engine
from gradward._core.guard.loss_monitor import LossMonitor
from gradward._core.guard.metrics import LatestStep, flat_metrics
from gradward._core.guard.readings import READING_COLUMNS, Value
from gradward._core.guard.recorder import Outputs, Recorder
from gradward._core.guard.step import Outcome
from gradward._evidence import RankInfo, WriterIdentity, log_name

MOMENTS = 3


class Closable(Protocol):
    def close(self) -> None: ...


class Monitor:
    """Records a guard's steps, and keeps what it knows of the loss, the checkpoints and privacy budgets.

    `tracks` says whether anyone records this guard's steps, on this rank or another.
    """

    def __init__(self, recorder: Recorder | None = None, tracks: bool = False) -> None:
        self.recorder, self.tracks = recorder or Recorder(), tracks
        self.loss_monitor, self.checkpoint_history = LossMonitor(), CheckpointHistory()
        self.budgets = Budgets()
        self.loss: float | None = None  # The workers' median in their latest report, if most gave one.
        # False under gossip, which judges differences of weights, and which reports absences itself.
        self.of_gradients = True
        self._latest = LatestStep()
        self._moments: torch.Tensor | None = None
        self._medians: dict[str, float] = {}  # For the next step's record.
        self._absent: set[int] = set()
        self._left_out: set[int] = set()  # Of any backward pass of the latest step,
        self._always_out: set[int] = set()  # and who has no part in its update so far.
        self._refusing = False

    def close_with(self, host: Closable) -> None:
        """Call `host.close()` when the process ends, and close the outputs if `host` is collected first."""
        recorder, reference = self.recorder, weakref.ref(host)
        recorder.close_with(host, lambda: (reference() or recorder).close())

    def state(self) -> dict[str, Any]:
        return {
            "vitals": self.loss_monitor.state(),
            "way_back": self.checkpoint_history.state(),
            "origin": self.recorder.origin,
        }

    def resume(self, loss_monitor: LossMonitor, checkpoint_history: CheckpointHistory) -> None:
        self.loss_monitor, self.checkpoint_history = loss_monitor, checkpoint_history
        self._moments, self._medians, self._latest = None, {}, LatestStep()

    def metrics(self, engine: Engine, summary: Mapping[str, Any]) -> dict[str, float]:
        """`summary` is the host's."""
        return flat_metrics(engine, summary, self._latest)

    def extra_sums(
        self, device: torch.device, shard: int = 0, shards: int = 0, line: Mapping[int, Value] | None = None
    ) -> torch.Tensor:
        """What is to be summed over the shards along with the step: a table of readings, then moments."""
        line = line or {}
        numbers, first = np.zeros(shards * READING_COLUMNS + MOMENTS), shard * READING_COLUMNS
        for column, value in line.items():
            if not isinstance(value, torch.Tensor):
                numbers[first + column] = value
        extra_sums = to_device(numbers, device)
        for column, value in line.items():
            if isinstance(value, torch.Tensor):
                extra_sums[first + column] = value
        if self._moments is not None:
            extra_sums[-MOMENTS:], self._moments = self._moments, None
        return extra_sums

    @staticmethod
    def table(outcome: Outcome) -> Floats:
        return outcome.measured.extra_sums[:-MOMENTS].reshape(-1, READING_COLUMNS)

    def observe(self, engine: Engine, table: Floats, present: Flags, step: int) -> None:
        """Take in the workers' losses, metrics and learning rates: a line of `table` for each."""
        medians = self.loss_monitor.observe(
            table, present & ~engine.roster.flags(engine.roster.proven), engine.roster, step
        )
        if medians.metric is not None:
            self.recorder.emit(medians.metric)
        for name, value in ("loss", medians.loss), ("lr", medians.rate):
            if value is not None:
                self._medians[name] = statistics.short(value)
        self.loss = medians.loss

    def note_file(self, kind: str, step: int, data: dict[str, Any], by: tuple[Worker, ...]) -> None:
        """Record a checkpoint or a manifest."""
        if kind == "checkpoint":
            self.checkpoint_history.note(data["path"], step)
        self.recorder.emit(Event(kind, step, f"At step {step}, {kind} {data['path']!r}.", by, data))

    def after_step(
        self, engine: Engine, outcome: Outcome, sketched: bool = False, record: dict[str, Any] | None = None
    ) -> None:
        """`record` takes the place of the engine's figures."""
        step, measured, self._refusing = engine.steps - 1, outcome.measured, False
        left_out = set(outcome.excluded.nonzero()[0].tolist())
        if measured.same_step:
            self._after_further_pass(engine, outcome, left_out)
            return
        medians, self._medians = self._medians, {}
        self._left_out, self._always_out = left_out, set(range(engine.n)) if outcome.dropped else left_out
        if self.budgets.is_due(step):
            self.report_budgets(step)
            if engine.settings.iid is not False and (odd := self.budgets.unequal(engine.settings.workers)):
                engine.roster.emit_once("unequal_noise", step, odd)
        if record or self.recorder.wants_steps:
            self._latest = LatestStep(record or engine.step_data(outcome))
        else:
            self._latest = LatestStep.deferred(engine, outcome)
        if not self.tracks:
            return
        if self.recorder.closed:
            engine.roster.emit_once("closed", step)
        if self.of_gradients:
            self._note_presence(engine, set((~measured.present).nonzero()[0].tolist()), step)
        if self.recorder.wants_steps:
            data = {**self._latest.data(), **medians}
            if measured.extra_sums[-MOMENTS]:
                data |= statistics.moments(*measured.extra_sums[-MOMENTS:].tolist())
            self.recorder.record(Event("step", step, "", engine.roster.names(sorted(left_out)), data))
        if self.wants_update(engine, outcome) and not (sketched or measured.by_summaries):
            self.note_update([outcome.vector()], outcome)

    def wants_update(self, engine: Engine, outcome: Outcome) -> bool:
        """Whether the moments of the step that has just ended are to be recorded."""
        due = (engine.steps - 1) % statistics.MOMENTS_EVERY == 0 and not outcome.measured.same_step
        return due and self.tracks and self.of_gradients and not outcome.skip

    def note_update(self, parts: Sequence[torch.Tensor], outcome: Outcome) -> None:
        """`parts` are this rank's share of the update."""
        self._moments = torch.stack(
            [statistics.partial_moments(part, outcome.scale or 1.0) for part in parts]
        ).sum(0)

    def report_budgets(self, step: int) -> None:
        if (event := self.budgets.event_if_changed(step)) is not None:
            self.recorder.emit(event)

    def note_refusal(self, error: GradwardError, step: int) -> None:
        """The error reaches the caller, so it is not logged as well. A run of them is recorded once."""
        if not self._refusing:
            self._refusing = True
            data = {"error": type(error).__name__}
            self.recorder.record(Event("refused", step, str(error), data=data), shared=False)

    def _after_further_pass(self, engine: Engine, outcome: Outcome, left_out: set[int]) -> None:
        """A step has one record, from its first pass, and one more for each that changes who had a part."""
        always_out = set(range(engine.n)) if outcome.dropped else self._always_out & left_out
        others, counted = left_out - self._left_out, self._always_out - always_out
        if (others or always_out != self._always_out) and self.tracks and self.recorder.wants_steps:
            data = engine.step_data(outcome) | {"pass": engine.passes[0]}
            if counted:
                data["counted"] = list(engine.roster.names(sorted(counted)))
            self.recorder.record(
                Event("step", engine.steps - 1, "", engine.roster.names(sorted(others)), data)
            )
        self._left_out, self._always_out = self._left_out | left_out, always_out

    def _note_presence(self, engine: Engine, absent: set[int], step: int) -> None:
        roster, before, self._absent = engine.roster, self._absent, absent
        for kind, positions, text in (
            ("departed", sorted(absent - before), "Out of data"),
            ("joined", sorted(before - absent), "With data again"),
        ):
            if positions:
                message = f"{text} at step {step}: {roster.format_names(positions)}."
                self.recorder.emit(Event(kind, step, message, roster.names(positions)))


def open_monitor(
    engine: Engine,
    outputs: Outputs,
    summary: Mapping[str, Any],
    rank: RankInfo | None = None,
    writers: Sequence[WriterIdentity] = (),
) -> Monitor:
    """Open the outputs, record how the guard starts, and from then on record all of its roster's events.

    `rank` and `writers` are for a job, where several ranks write a log.
    """
    settings, roster, recorder = engine.settings, engine.roster, Recorder()
    if rank is None:
        rank = RankInfo(secrets.token_hex(8), None, socket.gethostname(), True, True, True, outputs.run_name)
        writers = [WriterIdentity(log_name(None), outputs.key)]
    data = {
        "gradward": __version__,
        "workers": settings.workers,
        "seats": roster.placements
        and [[placement.host, placement.device] for placement in roster.placements],
        "writer": rank.worker,
        "settings": settings.describe(),
        "summary": summary,
    }
    recorder.open(outputs, rank, writers, Event("start", 0, str(summary).partition("\n")[0], data=data))
    if settings.planned is None:
        recorder.emit(Event("joined", 0, f"{engine.n} workers take part.", settings.workers))
    roster.listener = recorder.record
    return Monitor(recorder, tracks=True)
