"""The mode of a trainer, which has no wrapped model and no optimizer until it starts."""

import contextlib
import copy
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.events import Worker, announce
from gradward._base.text import listed
from gradward._core import Engine, Guard, PathLike, Summary, check_path, for_any_model, without_keys
from gradward._distributed.adapters.trainers import saved
from gradward._distributed.batches import count_tokens
from gradward._distributed.hooks import innermost
from gradward._distributed.modes.base import NO_SAVED_STATE, JobMode
from gradward._distributed.options import JobOptions, is_off
from gradward._distributed.set_up import set_up_job

TRAINERS: "weakref.WeakSet[TrainerMode]" = weakref.WeakSet()


class _Waiting(Summary):
    """The summary of a trainer that has not started."""

    def __str__(self) -> str:
        return (
            "gradward is WAITING for the trainer to start: nothing is protected yet.\n"
            f"Named: {listed([repr(worker) for worker in self['named']]) or 'nobody'}."
        )


class TrainerMode:
    """Sets up a job's mode when the trainer starts, and carries the guard's state from run to run."""

    def __init__(self, options: JobOptions, n: int) -> None:
        TRAINERS.add(self)
        self.options, self._n = options, n
        self._job: JobMode | None = None
        self._model: weakref.ref[Any] | None = None
        self._optimizers: list[Any] = []
        self._held: saved.State | None = None  # Newer than the job's own, and due to be loaded into it.
        self._last: Summary | None = None  # Of a run in other processes.
        self._notes: list[tuple[str, Path]] = []  # Files that were noted before there was a job to tell.

    def __repr__(self) -> str:
        return (
            f"<gradward guard of a trainer: mode={self.summary()['mode']!r}, named={list(self.guard.named)}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the verdicts, and waits for a job of its own."""
        # The options come second, since a listener among them may refer to the guard.
        state = {"options": self.options, "_held": self.state_dict() or None, "_notes": self._notes}
        return TrainerMode, (JobOptions(), self._n), state

    @property
    def guard(self) -> Guard:
        """The one that knows the latest verdicts."""
        if self._held is not None:
            return saved.reader(self._held)
        return self._job.guard if self._job else Guard.around(Engine(JobOptions().check(1).settings, None))

    @property
    def tracked(self) -> bool:
        """Whether any rank has a log or a listener."""
        return self._job is not None and self._job.guard.monitor.tracks

    def summary(self) -> Summary:
        if self._job is not None:
            return self._job.summary()
        if self._last is not None:
            return Summary(self._last, named=list(self.guard.named))
        rule = self.options.rule
        return _Waiting(
            mode="waiting",
            rule=getattr(rule, "name", rule),
            action=self.options.action,
            n=self._n,
            tolerance=0,
            tolerance_left=0,
            named=list(self.guard.named),
            left_out=[],
            named_elsewhere=[],
            steps=0 if self._held is None else self._held["steps"],
            run_dir=None,
            topology="none",
            path="none",
            optimizer_steps=0,
            protected_steps=0,
            not_covered=["Every gradient: training has not started."],
        )

    def metrics(self) -> dict[str, float]:
        guard = self.guard
        return guard.monitor.metrics(guard.engine, self.summary())

    def pardon(self, worker: Worker) -> None:
        if self._held is not None:
            reader = saved.reader(self._held)
            reader.pardon(worker)
            self._held = without_keys(reader.state_dict())
        elif self._job is not None:
            self._job.pardon(worker)
        else:
            raise ConfigError(
                f"Worker {worker!r} is not named: training has not started. A checkpoint's verdicts arrive "
                "when it does, so pardon those from a callback."
            )

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything learnt so far, which is empty at first. Store it privately."""
        if self._held is not None:
            return copy.deepcopy(dict(self._held))
        return {} if self._job is None else self._job.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, now or when training starts. A refused state changes nothing."""
        if isinstance(state_dict, Mapping) and not state_dict and self._job is None:
            self._held = None
        elif self._job is not None:
            self._job.load_state_dict(state_dict)
            self._held = None
        else:
            saved.reader(state_dict)
            self._held = copy.deepcopy(dict(state_dict))

    def vouch(self, state_dict: Mapping[str, Any] | None) -> str:
        if self._job is not None:
            return self._job.vouch(state_dict)
        if is_off():
            return ""
        raise ConfigError(
            "No training has run in this process, so there are no replicas to compare. Call vouch() on "
            "every rank once the trainer has started, from a callback if it spawns its ranks."
        )

    def observe(self, loss: Any, metric: Any, chance: Any, lower_is_better: Any) -> None:
        """Values from before training starts are passed over."""
        if self._job is not None:
            self._job.observe(loss, metric, chance, lower_is_better)

    def note_tokens(self, tokens: Any) -> None:
        if self._job is not None:
            self._job.note_tokens(tokens)

    def note_batch(self, arguments: Iterable[object]) -> None:
        """Count the tokens of the batch among a training step's arguments, if it is of a known kind."""
        if (tokens := count_tokens(*arguments)) is not None:
            self.note_tokens(tokens)

    def close(self) -> None:
        if self._job is not None:
            self._job.close()

    def note_file(self, kind: str, path: PathLike) -> None:
        place = check_path("path", path)
        if self._job is not None and self._held is None:
            self._job.note_file(kind, place)
        elif place.exists():
            self._notes.append((kind, place))
        else:
            raise ConfigError(f"There is no {place}. Note a {kind} after it is written.")

    def note_saved(self, path: object) -> None:
        """A checkpoint of the trainer's own. One that is not on this file system is no reason to stop."""
        with contextlib.suppress(ConfigError):
            if self._job is not None or self._held is not None:
                self.note_file("checkpoint", str(path))

    def note_loss(self, loss: Any) -> None:
        with contextlib.suppress(ConfigError):  # A step may return anything, or nothing.
            if self.tracked:
                self.observe(loss.get("loss") if isinstance(loss, Mapping) else loss, None, None, False)

    def covers(self, model: object) -> bool:
        return self._model is not None and self._model() is model

    def bind(self, model: Any, optimizers: Sequence[Any], alone: bool) -> None:
        """Protect this model unless that is done. Cheap enough to call at every step."""
        inner = [innermost(optimizer) for optimizer in optimizers]
        changed = not set(map(id, inner)) <= set(map(id, self._optimizers))
        if not self.covers(model) or (changed and self.summary()["topology"] == "none"):
            self._start(model, optimizers, alone)
            self._model, self._optimizers = weakref.ref(model), inner
        elif changed and self._job is not None:  # A wrapper takes its hook only once.
            self._job.use_optimizers(optimizers)
            self._optimizers = inner
        # A guard that is off only passes the state on to later checkpoints.
        if self._held is not None and self._job is not None and not is_off():
            # Verdicts are about machines, so they outlast a change of model or of its frozen layers.
            fits = self._held["width"] == self._job.state_dict()["width"]
            self._job.load_state_dict(self._held if fits else for_any_model(self._held))
            self._held = None
        while self._notes and self._job is not None:
            self._job.note_file(*self._notes.pop(0))

    def _start(self, model: Any, optimizers: Sequence[Any], alone: bool) -> None:
        self.close()
        job = set_up_job(model, list(optimizers), options=self.options, alone=alone).mode
        if self._held is None and self._job is not None:
            self._held = self._job.state_dict()
        self._job, job.in_trainer = job, True

    def for_checkpoint(self) -> dict[str, Any]:
        """One rank writes a checkpoint, and all of them read it."""
        state = self.state_dict()
        return without_keys(state) if state else {}

    def resume(self, state: saved.State | None) -> None:
        """Take a checkpoint's state, for the model that is about to be trained."""
        if state is None:
            announce(NO_SAVED_STATE)
        elif state:
            if not is_off():
                saved.reader(state)
            self._held = state

    def take_over(self, state: saved.State, summary: Mapping[str, Any]) -> None:
        """Take over what a copy has learnt in another process."""
        self._held = state or None
        if summary["mode"] != "waiting":
            self._last = Summary(summary)


def unbound() -> ConfigError:
    return ConfigError(
        "The trainer is about to train a model that gradward has not protected, so it was stopped. Call "
        "protect(trainer) before training starts, and leave its callback among the trainer's callbacks."
    )
