"""`Guard`, the one owner of a step, whether the user, a job or the server brings the gradients."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from gradward._base.errors import ConfigError, GradwardError
from gradward._base.events import Event, Verdict, Worker
from gradward._base.files import digest_of
from gradward._base.options import whole_number
from gradward._core.aggregation.aggregate import InputRows, checked_reference, read_rows
from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.rule import Rule
from gradward._core.arrays import Floats, to_device
from gradward._core.detection.adam import Moments
from gradward._core.detection.summaries import BATCH_FIELDS, TOKENS
from gradward._core.guard import state
from gradward._core.guard.engine import Engine
from gradward._core.guard.monitor import Monitor, open_monitor
from gradward._core.guard.readings import Value, readings_table, token_counts
from gradward._core.guard.recorder import Outputs, PathLike, check_outputs, check_path
from gradward._core.guard.roster import verdict_fields
from gradward._core.guard.settings import Action, check_parameters, check_settings
from gradward._core.guard.step import PendingStep, StepInputs
from gradward._core.guard.summary import Summary, summarise
from gradward._evidence import OnEvent, RankInfo, WriterIdentity


@dataclass(frozen=True)
class Step:
    """What `Guard.step` returns."""

    update: Any  # Of the same type, dtype and device as the gradients.
    excluded: tuple[Worker, ...]  # Those whose gradients had no part in it.
    events: tuple[Event, ...]


class Guard:
    """Byzantine-robust aggregation: turns each step's gradients into one update, and names bad workers.

    `workers` is their number, or their names in the order of the gradients. `parameters` maps names to
    numbers of values, in order, so that verdicts can say which are affected. The other keywords are
    those of `protect`. Nothing is guaranteed once half of the workers, or more than `f`, are bad.
    """

    _tokens: Floats | None = None  # Of the next step's batches.
    read_moments: Callable[[], Iterable[Moments]] | None = None  # For a host that has the optimizer.

    def __init__(
        self,
        workers: int | Iterable[Worker],
        rule: Rule | str = "auto",
        *,
        f: int | None = None,
        action: Action = "exclude",
        iid: bool | None = None,
        momentum: float = 0.0,
        seed: int | None = None,
        run_dir: PathLike | None = None,
        audit_key: PathLike | None = None,
        heads_dir: PathLike | None = None,
        on_event: OnEvent = None,
        parameters: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        settings = check_settings(workers, rule, f, action, iid, momentum, seed, options)
        engine = Engine(settings, None if parameters is None else check_parameters(parameters))
        self.engine, self.monitor = engine, Monitor()
        self.open(check_outputs(run_dir, audit_key, heads_dir, on_event), "local", [])
        self.monitor.close_with(self)
        engine.warn_if_unprotected()

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.engine.settings.describe().items())
        return f"<gradward guard of {self.engine.n} workers: {settings}, named={list(self.named)}>"

    @property
    def named(self) -> dict[Worker, Verdict]:
        """The workers found bad, each with the evidence."""
        return self.engine.verdicts()

    def step(self, rows: Any, *, reference: Any = None) -> Step:
        """Take one gradient from each worker, as an (n, d) tensor or array. `reference` is for `fltrust`."""
        given, matrix, inputs = self._read(rows, reference)
        self._tokens = None
        with self.stepping(matrix, inputs) as step:
            outcome = self.engine.decide(step)
        excluded = self.engine.roster.names(np.flatnonzero(outcome.weights == 0))
        return Step(given.to_input_type(outcome.vector()), excluded, step.events)

    def observe(
        self,
        loss: Any = None,
        metric: Any = None,
        *,
        tokens: Any = None,
        chance: float | None = None,
        lower_is_better: bool = False,
    ) -> None:
        """Watch a training loss or a validation metric: one number, or one for each worker.

        `chance` is what guessing would score. Alarms are among the next step's events. `tokens` is how much
        data is behind each worker's next gradient, which excuses a length that goes with it.
        """
        engine, counts = self.engine, None if tokens is None else token_counts(tokens, self.engine.n)
        if loss is not None or metric is not None or tokens is None:
            table = readings_table(engine.n, loss, metric, chance, lower_is_better)
            self.monitor.observe(engine, table, np.ones(engine.n, dtype=bool), engine.steps)
        self._tokens = self._tokens if counts is None else counts

    def summary(self) -> Summary:
        """The mode, the tolerance left and what is not covered: a dict that prints as text."""
        return self.summarise("local", [])

    def metrics(self) -> dict[str, float]:
        """The counts so far and the latest step's figures, as a flat dict for `wandb.log` or MLflow."""
        return self.monitor.metrics(self.engine, self.summary())

    def pardon(self, worker: Worker) -> None:
        """Let a named worker back in, with a clean record."""
        if worker not in self.named:
            raise ConfigError(f"Worker {worker!r} is not named. Named now: {list(self.named) or 'nobody'}.")
        self.engine.pardon(worker)

    def note_checkpoint(self, path: PathLike) -> None:
        """Say that this file or folder holds the model as it is now. The audit log gets its SHA-256."""
        self.note_file("checkpoint", path)

    def note_manifest(self, path: PathLike) -> None:
        """Put the SHA-256 of the data's manifest in the audit log."""
        self.note_file("manifest", path)

    def last_clean_checkpoint(self, *, margin: int = 0) -> Path | None:
        """The latest noted checkpoint that still exists and is from before any named worker was suspect.

        A small attack begins before it is suspected, so `margin` asks for one that many steps older still.
        """
        verdicts = [
            *self.named.values(),
            *(verdict for verdict, _ in self.engine.roster.named_elsewhere.values()),
        ]
        return self.monitor.checkpoint_history.last_clean(verdicts, whole_number("margin", margin, least=0))

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything learnt so far. It holds the secret key of the sketches: store it privately."""
        return state.save_state(self.engine) | self.monitor.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, under this guard's own settings. A refused state changes nothing."""
        self.resume(state.restore_state(self.engine, state_dict))

    def close(self) -> None:
        """End the audit log and the listeners, as the end of the process does. The defence stays on."""
        self.end(self.summary())

    # The rest is for gradward's own hosts, which hold a guard: jobs, the server, Flower and the arena.

    @classmethod
    def around(cls, engine: Engine) -> Self:
        """A guard with no outputs yet. A host that opens some also calls `monitor.close_with(itself)`."""
        guard = cls.__new__(cls)
        guard.engine, guard.monitor = engine, Monitor()
        return guard

    def open(
        self,
        outputs: Outputs,
        mode: str,
        gaps: Sequence[str],
        rank: RankInfo | None = None,
        writers: Sequence[WriterIdentity] = (),
        **more: object,
    ) -> None:
        """Start the audit log and the listeners, if there are any. The arguments are as for `summarise`."""
        if outputs or rank is not None:
            summary = summarise(self.engine, outputs.run_dir, mode, gaps, **more)
            self.monitor = open_monitor(self.engine, outputs, summary, rank, writers)

    @contextlib.contextmanager
    def stepping(
        self,
        rows: Rows,
        inputs: StepInputs,
        *,
        engine: Engine | None = None,
        readings: Mapping[int, Value] | None = None,
    ) -> Iterator[PendingStep]:
        """One step, and its record. Within the block the host goes through the phases that `Engine` lists.

        `engine` stands in for the guard's own, where only some workers take part. `readings` are one rank's
        loss, metric and so on, which reach all ranks in the step's exchange.
        """
        engine, monitor = engine or self.engine, self.monitor
        if readings is not None:
            sums = monitor.extra_sums(rows.device, engine.shard, engine.shards, readings)
            inputs = replace(inputs, extra_sums=sums)
        elif monitor.tracks:
            inputs = replace(inputs, extra_sums=monitor.extra_sums(rows.device))
        number = engine.steps - inputs.same_step
        try:
            with engine.stepping(rows, inputs) as step:
                yield step
                outcome = engine.decide(step)
        except GradwardError as error:
            monitor.note_refusal(error, number)
            raise
        if readings is not None:
            monitor.observe(engine, monitor.table(outcome), outcome.present, engine.steps - 1)
        monitor.after_step(engine, outcome, inputs.sketched, step.record)
        # A job's ranks hold only parts of the update, and store them as they deliver them.
        if engine.keeps_previous and engine.roster.placements is None:
            engine.previous = outcome.vector().clone()
        step.events = engine.roster.take_events()

    def rehearse(self, rows: torch.Tensor, *, reference: Any = None) -> torch.Tensor:
        """The update that `step` would give, with no change of state."""
        _, matrix, inputs = self._read(rows, reference)
        return self.engine.rehearse(matrix, inputs).vector()

    def summarise(self, mode: str, gaps: Sequence[str], **more: object) -> Summary:
        """`gaps` is what the host leaves uncovered, and `more` are its own entries."""
        recorder = self.monitor.recorder
        if recorder.failing or recorder.closed:
            cause = "it is closed" if recorder.closed else "THE AUDIT LOG CANNOT BE WRITTEN"
            gaps = [f"The record of these steps: {cause}.", *gaps]
        return summarise(self.engine, recorder.run_dir, mode, gaps, **more, **self.monitor.budgets.summary())

    def note_file(self, kind: str, path: PathLike, by: tuple[Worker, ...] = ()) -> dict[str, Any]:
        """Record a checkpoint or a manifest, and return the event's data."""
        place = check_path("path", path)
        try:
            place.stat()
            digest, size = digest_of(place) if self.monitor.tracks else (None, None)
        except OSError as error:
            raise ConfigError(
                f"Cannot read {error.filename or place}: {error.strerror}. Note a {kind} after it is "
                "written, and on the rank that wrote it."
            ) from error
        data = {"path": str(place), "sha256": digest, "bytes": size}
        self.monitor.note_file(kind, self.engine.steps, data, by)
        return data

    def resume(self, restored: state.Restored) -> None:
        """Take over a state that has been checked, and record that."""
        self.engine = restored.engine
        self.monitor.resume(restored.loss_monitor, restored.checkpoint_history)
        steps, named = self.engine.steps, self.named
        message = f"The guard goes on from step {steps}, with {len(named)} named."
        roster, verdicts = self.engine.roster, list(named.values())
        for seat, (verdict, _) in roster.named_elsewhere.items():  # A replica may have inherited several.
            if (position := roster.heir(seat, verdict)) is not None:
                verdicts.append(replace(verdict, worker=roster.workers[position]))
        data = {"verdicts": list(map(verdict_fields, verdicts)), "origin": restored.origin}
        self.monitor.recorder.emit(Event("resumed", steps, message, tuple(named), data))

    def end(self, summary: Summary) -> None:
        """Close the outputs, with the host's summary as the last record."""
        steps = self.engine.steps
        self.monitor.report_budgets(max(steps - 1, 0))
        message = f"The guard was closed after {steps} steps."
        self.monitor.recorder.close(Event("end", steps, message, data={"summary": summary}))

    def _read(self, rows: Any, reference: Any) -> tuple[InputRows, Rows, StepInputs]:
        engine, given = self.engine, read_rows(rows)
        n, width = given.matrix.shape
        if n != engine.n or engine.width not in (None, width):
            raise ConfigError(
                f"This guard takes gradients of shape ({engine.n}, {engine.width or 'd'}), one a worker and "
                f"equally wide at every step, not ({n}, {width})."
            )
        trusted = checked_reference(engine.settings.rule, reference, given.matrix)
        batches = np.zeros((n, BATCH_FIELDS))
        batches[:, TOKENS] = 0 if self._tokens is None else self._tokens
        moments = None if self.read_moments is None else list(self.read_moments())
        inputs = StepInputs(
            reference=trusted, batches=to_device(batches, given.matrix.device), moments=moments
        )
        return given, Rows.of([given.matrix]).select(given.order), inputs
