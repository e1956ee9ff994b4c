"""A server's guard: what a job needs of it, and the one for gradients without masks."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from gradward._core.guard.engine import Engine
from gradward._core.guard.recorder import Outputs
from gradward._core.guard.settings import Settings
from gradward._core.guard.summary import Summary
from gradward._server.membership import Membership
from gradward._server.training.learner import Learner


class ServerGuard(Protocol):
    """A membership, with what one kind of job adds to its summary and its saved state."""

    membership: Membership

    def summary(self) -> Summary: ...
    def pardon(self, worker: str) -> None: ...
    def state_dict(self, checkpoint: Path | None = None) -> dict[str, Any]: ...
    def resume(self, saved: Mapping[str, Any] | None, verdicts: Iterable[Mapping[str, Any]]) -> None: ...
    def close(self) -> None: ...


class PlainGuard:
    """The guard of a job without masks. It adds the results of any replay audits to the summary."""

    def __init__(self, settings: Settings, learner: Learner, outputs: Outputs, gaps: list[str]) -> None:
        self.membership = Membership(Engine(settings, learner.schema.sizes), outputs, "server", gaps)
        self.membership.guard.monitor.close_with(self)
        self._auditor = learner.auditor

    def summary(self) -> Summary:
        summary = self.membership.summary()
        return self._auditor.with_results(summary) if self._auditor else summary

    def pardon(self, worker: str) -> None:
        self.membership.pardon(worker)

    def state_dict(self, checkpoint: Path | None = None) -> dict[str, Any]:
        return self.membership.state_dict(checkpoint)

    def resume(self, saved: Mapping[str, Any] | None, verdicts: Iterable[Mapping[str, Any]]) -> None:
        self.membership.resume(saved, verdicts)

    def close(self) -> None:
        self.membership.guard.end(self.summary())
