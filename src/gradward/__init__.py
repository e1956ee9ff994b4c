"""Keeps PyTorch distributed training learning when some workers send bad gradients."""

import importlib
from typing import TYPE_CHECKING, Any

from gradward._base.errors import (
    ArtefactError,
    ConfigError,
    GradwardError,
    QuorumError,
    RefusedError,
    WorkerLostError,
    WorkerNamedError,
)
from gradward._base.events import Event, Verdict
from gradward._base.version import __version__ as __version__

if TYPE_CHECKING:
    from gradward._core.aggregation import Rule, aggregate
    from gradward._core.guard import Guard
    from gradward._core.privacy.make_private import make_private
    from gradward._deploy.checker import check
    from gradward._distributed.entry import protect
    from gradward._distributed.topology.voting_groups import voting_group
    from gradward._server.worker.link import connect

__all__ = [
    "ArtefactError",
    "ConfigError",
    "Event",
    "GradwardError",
    "Guard",
    "QuorumError",
    "RefusedError",
    "Rule",
    "Verdict",
    "WorkerLostError",
    "WorkerNamedError",
    "aggregate",
    "check",
    "connect",
    "make_private",
    "protect",
    "voting_group",
]

# These need torch, which takes seconds to import and which `gradward --help` can do without.
_HOMES = {
    "Rule": "_core.aggregation",
    "aggregate": "_core.aggregation",
    "Guard": "_core.guard",
    "protect": "_distributed.entry",
    "connect": "_server.worker.link",
    "make_private": "_core.privacy.make_private",
    "voting_group": "_distributed.topology.voting_groups",
    "check": "_deploy.checker",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gradward' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"gradward.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
