"""What every guard offers, wherever its rows come from."""

from collections.abc import Mapping
from typing import Any

from gradward._errors import ConfigError
from gradward._events import Verdict, Worker
from gradward._guard import state
from gradward._guard.engine import Engine
from gradward._guard.summary import Summary, summarise


class BaseGuard:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self._engine.settings.describe().items())
        return f"<gradward guard of {self._engine.n} workers: {settings}, named={list(self.named)}>"

    @property
    def named(self) -> dict[Worker, Verdict]:
        """The workers found bad, each with the evidence."""
        return {verdict.worker: verdict for verdict in self._engine.roster.verdicts.values()}

    def summary(self) -> Summary:
        """The mode, the tolerance left and what is not covered: a dict that prints as text."""
        return summarise(self._engine, "local", [])

    def pardon(self, worker: Worker) -> None:
        """Let a named worker back in, with a clean record. In a job, call it on all ranks at once."""
        if worker not in self.named:
            raise ConfigError(f"Worker {worker!r} is not named. Named now: {list(self.named) or 'nobody'}.")
        self._engine.pardon(self._engine.settings.workers.index(worker))

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything learnt so far. It holds the secret key of the sketches: store it privately."""
        return state.save(self._engine)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, under this guard's own settings. A refused state changes nothing."""
        self._engine = state.restored(self._engine, state_dict)
