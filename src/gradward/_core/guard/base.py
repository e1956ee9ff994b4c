"""What every guard offers, wherever its rows come from."""

import secrets
import socket
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.events import Event, Verdict, Worker
from gradward._base.files import digest_of
from gradward._base.options import whole_number
from gradward._base.version import __version__
from gradward._core.guard import state
from gradward._core.guard.checkpoint_history import CheckpointHistory
from gradward._core.guard.engine import Engine
from gradward._core.guard.loss_monitor import LossMonitor
from gradward._core.guard.monitor import Monitor
from gradward._core.guard.outputs import Outputs, PathLike, check_path
from gradward._core.guard.recorder import Recorder
from gradward._core.guard.roster import plain
from gradward._core.guard.summary import Summary, summarise
from gradward._evidence.audit import WriterIdentity, log_name
from gradward._evidence.live import RankInfo


class BaseGuard:
    def __init__(self, engine: Engine, monitor: Monitor | None = None) -> None:
        self._engine, self._monitor = engine, monitor or Monitor()
        recorder, reference = self._monitor.recorder, weakref.ref(self)
        recorder.close_with(self, lambda: (reference() or recorder).close())

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self._engine.settings.describe().items())
        return f"<gradward guard of {self._engine.n} workers: {settings}, named={list(self.named)}>"

    @property
    def named(self) -> dict[Worker, Verdict]:
        """The workers found bad, each with the evidence."""
        return {verdict.worker: verdict for verdict in self._engine.roster.verdicts.values()}

    def summary(self) -> Summary:
        """The mode, the tolerance left and what is not covered: a dict that prints as text."""
        return summarise(self._engine, self._monitor.recorder, "local", [])

    def pardon(self, worker: Worker) -> None:
        """Let a named worker back in, with a clean record. In a job, call it on all ranks at once."""
        if worker not in self.named:
            raise ConfigError(f"Worker {worker!r} is not named. Named now: {list(self.named) or 'nobody'}.")
        self._engine.pardon(self._engine.settings.workers.index(worker))

    def note_checkpoint(self, path: PathLike) -> None:
        """Say that this file or folder holds the model as it is now. The audit log gets its SHA-256.

        In a job, call it on one rank, once the checkpoint is whole. The others learn of it at the next step.
        """
        self._note_file("checkpoint", check_path("path", path))

    def note_manifest(self, path: PathLike) -> None:
        """Put the SHA-256 of the data's manifest in the audit log. In a job, call it on one rank."""
        self._note_file("manifest", check_path("path", path))

    def last_clean_checkpoint(self, *, margin: int = 0) -> Path | None:
        """The latest noted checkpoint that still exists and is from before any named worker was suspect.

        A quiet attack begins before it is suspected, so `margin` asks for one that many steps older still.
        """
        roster = self._engine.roster
        verdicts = [*roster.verdicts.values(), *(verdict for verdict, _ in roster.away.values())]
        return self._monitor.checkpoint_history.last_clean(verdicts, whole_number("margin", margin, least=0))

    def close(self) -> None:
        """End the audit log and the listeners, as the end of the process does. The defence stays on."""
        steps = self._engine.steps
        self._monitor.tell_budgets(max(steps - 1, 0))
        end = Event(
            "end", steps, f"The guard was closed after {steps} steps.", data={"summary": self.summary()}
        )
        self._monitor.recorder.close(end)

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything learnt so far. It holds the secret key of the sketches: store it privately."""
        return state.save(self._engine) | self._monitor.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, under this guard's own settings. A refused state changes nothing."""
        self._engine, loss_monitor, checkpoint_history = state.restored(self._engine, state_dict)
        self._resumed(loss_monitor, checkpoint_history, state_dict.get("origin"))

    def _resumed(
        self, loss_monitor: LossMonitor, checkpoint_history: CheckpointHistory, origin: str | None
    ) -> None:
        self._monitor.resume(loss_monitor, checkpoint_history)
        steps, named = self._engine.steps, self.named
        message = f"The guard goes on from step {steps}, with {len(named)} named."
        verdicts = [plain(verdict) for verdict in named.values()]
        data = {"verdicts": verdicts, "origin": origin}
        self._monitor.recorder.tell(Event("resumed", steps, message, tuple(named), data))

    def _note_file(self, kind: str, path: Path) -> None:
        try:
            path.stat()
            digest, size = digest_of(path) if self._monitor.tracks else (None, None)
        except OSError as error:
            raise ConfigError(
                f"Cannot read {error.filename or path}: {error.strerror}. Note a {kind} after it is written, "
                "and on the rank that wrote it."
            ) from error
        self._share_file(kind, self._engine.steps, {"path": str(path), "sha256": digest, "bytes": size})

    def _share_file(self, kind: str, step: int, data: dict[str, Any]) -> None:
        self._hear_of_file(kind, step, data, ())

    def _hear_of_file(self, kind: str, step: int, data: dict[str, Any], by: tuple[Worker, ...]) -> None:
        if kind == "checkpoint":
            self._monitor.checkpoint_history.note(data["path"], step)
        self._monitor.recorder.tell(Event(kind, step, f"At step {step}, {kind} {data['path']!r}.", by, data))


def open_recorder(
    engine: Engine,
    outputs: Outputs,
    place: RankInfo,
    keepers: Sequence[WriterIdentity],
    mode: str,
    gaps: list[str],
    **more: object,
) -> Recorder:
    """A recorder that has been told how the guard starts, and that hears all that its roster says."""
    recorder, settings, roster = Recorder(), engine.settings, engine.roster
    recorder.run_dir = outputs.run_dir
    summary = summarise(engine, recorder, mode, gaps, **more)
    data = {
        "gradward": __version__,
        "workers": settings.workers,
        "seats": roster.seats and [[seat.host, seat.device] for seat in roster.seats],
        "writer": place.worker,
        "settings": settings.describe(),
        "summary": summary,
    }
    recorder.open(outputs, place, keepers, Event("start", 0, str(summary).partition("\n")[0], data=data))
    if settings.planned is None:
        recorder.tell(Event("joined", 0, f"{engine.n} workers take part.", settings.workers))
    roster.listener = recorder.record
    return recorder


def open_sole_recorder(engine: Engine, outputs: Outputs, mode: str, gaps: list[str]) -> Recorder:
    """For a guard that has no other ranks to keep its log."""
    place = RankInfo(secrets.token_hex(8), None, socket.gethostname(), True, True, True, outputs.run_name)
    return open_recorder(engine, outputs, place, [WriterIdentity(log_name(None), outputs.key)], mode, gaps)
