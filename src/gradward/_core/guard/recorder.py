"""Where a guard's events go: its audit log and its listeners. All of a guard's output passes here."""

import gc
import multiprocessing.util
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.events import Event, announce
from gradward._base.signing import Signer
from gradward._evidence import (
    AuditLog,
    Dispatcher,
    Listener,
    RankInfo,
    WriterIdentity,
    check_listeners,
    log_name,
)

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Outputs:
    """Where a guard's events are to go, checked but not yet opened."""

    run_dir: Path | None = None
    heads_dir: Path | None = None
    signer: Signer | None = None
    listeners: tuple[Listener, ...] = ()

    def __bool__(self) -> bool:
        return self.run_dir is not None or bool(self.listeners)

    @property
    def run_name(self) -> str | None:
        return None if self.run_dir is None else self.run_dir.name

    @property
    def key(self) -> str:
        return "" if self.signer is None else self.signer.public


def check_outputs(run_dir: object, audit_key: object, heads_dir: object, on_event: Any) -> Outputs:
    listeners = check_listeners(on_event)
    if run_dir is None:
        if audit_key is not None or heads_dir is not None:
            raise ConfigError("audit_key and heads_dir are for the audit log, which needs run_dir too.")
        return Outputs(listeners=listeners)
    folder = check_path("run_dir", run_dir)
    heads = None if heads_dir is None else check_path("heads_dir", heads_dir)
    if heads == folder:
        raise ConfigError(
            "heads_dir is for a copy that an intruder cannot reach. Choose another than run_dir."
        )
    try:
        signer = Signer.fresh() if audit_key is None else Signer.load(check_path("audit_key", audit_key))
    except ArtefactError as error:
        raise ConfigError(str(error)) from error
    return Outputs(folder, heads, signer, listeners)


def check_path(name: str, value: object) -> Path:
    """An absolute path, which a later change of directory does not move."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError(f"{name} must be a path, not {value!r}.")
    if "://" in text:
        raise ConfigError(f"{name} must be a path on a mounted file system, not a URL.")
    return Path(os.path.abspath(os.path.expanduser(text)))


# One rank may have these without the others, so they are no part of what the logs must agree on.
_LOCAL = {
    *("bypassed", "uncovered", "no_optimizer", "late", "lost", "resumed", "rolled_back"),
    *("checkpoint", "manifest", "log_failed", "log_recovered", "receiver_failed", "privacy"),
    *("backward_collective", "buffer_replaced", "frozen_differs", "recomputed"),
}
_DRAIN_SECONDS = 5.0
_OPEN: "weakref.WeakValueDictionary[Path, Recorder]" = weakref.WeakValueDictionary()


class Recorder:
    """Sends a guard's events to its audit log and its listeners.

    Until it is opened, and once it is closed, they go nowhere but to the `gradward` logger.
    """

    def __init__(self) -> None:
        self.run_dir: Path | None = None
        self.closed = False  # After having had somewhere to write.
        self._log: AuditLog | None = None
        self._dispatcher: Dispatcher | None = None
        self._step = self._resumptions = 0
        self._attempt: str | None = None

    def __reduce__(self) -> tuple[type["Recorder"], tuple[()]]:
        if self._log is not None or self._dispatcher is not None:
            raise ConfigError(
                "A guard with run_dir or on_event cannot be copied or pickled. Save guard.state_dict()."
            )
        return Recorder, ()

    @property
    def wants_steps(self) -> bool:
        return self._log is not None or (self._dispatcher is not None and self._dispatcher.wants_steps)

    @property
    def origin(self) -> str | None:
        """Where in the record a state that is saved now comes from. Steps repeat once a job goes back."""
        return self._attempt and f"{self._attempt}/{self._resumptions}"

    @property
    def failing(self) -> bool:
        return self._log is not None and self._log.failing

    def open(self, outputs: Outputs, rank: RankInfo, writers: Sequence[WriterIdentity], start: Event) -> None:
        """Raises `ConfigError` or `ArtefactError`, with nothing left open."""
        self.run_dir, self._attempt = outputs.run_dir, rank.attempt if outputs.run_dir else None
        if outputs.listeners:
            self._dispatcher = _with_second_try(
                lambda: Dispatcher(outputs.listeners, rank, self._report_failure)
            )
        try:
            if rank.writes_log and outputs.run_dir is not None and outputs.signer is not None:
                name = log_name(rank.worker)
                if outputs.run_dir / name in _OPEN:
                    gc.collect()  # A guard that was dropped may not have been collected yet.
                self._log = AuditLog(
                    outputs.run_dir,
                    name,
                    outputs.signer,
                    attempt=rank.attempt,
                    writers=writers,
                    start=start,
                    heads_dir=outputs.heads_dir,
                    on_trouble=self._report_failure,
                )
                _OPEN[outputs.run_dir / name] = self
        except BaseException:
            self.close()
            raise
        announce(start)
        if self._dispatcher is not None:
            self._dispatcher.send(start)

    def close_with(self, owner: object, on_close: Callable[[], None]) -> None:
        """Have `on_close` called when `owner` is collected or the process ends."""
        if self._log is not None or self._dispatcher is not None:
            # Unlike atexit this also runs in a child of multiprocessing, and never in a fork of this process.
            multiprocessing.util.Finalize(owner, on_close, exitpriority=0)

    def emit(self, event: Event, shared: bool = True) -> None:
        """Record an event, and log it too. It is `shared` if every rank's audit log must have it."""
        announce(event)
        self.record(event, shared)

    def record(self, event: Event, shared: bool = True) -> None:
        self._step = event.step + (event.kind == "step")
        self._resumptions += event.kind == "resumed"
        if (dispatcher := self._dispatcher) is not None:
            dispatcher.send(event)
        if (log := self._log) is not None:
            log.append(event, shared=shared and event.kind not in _LOCAL)

    def close(self, end: Event | None = None) -> None:
        end = end or Event("end", self._step, "The guard was closed.")
        self.closed |= self._log is not None or self._dispatcher is not None
        if (log := self._log) is not None:
            log.close(end)
            self._log = None
        dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher is not None:
            dispatcher.send(end)
            dispatcher.close(_DRAIN_SECONDS)

    def _report_failure(self, kind: str, message: str) -> None:
        self.emit(Event(kind, self._step, message), shared=False)


def _with_second_try(make: Callable[[], Dispatcher]) -> Dispatcher:
    try:
        return make()
    except ConfigError:
        gc.collect()  # A guard that was dropped may still hold the port.
        return make()
