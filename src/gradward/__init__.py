"""Keeps PyTorch distributed training learning when some workers send bad gradients."""

import importlib
from typing import TYPE_CHECKING, Any

from gradward._errors import (
    ArtefactError,
    ConfigError,
    GradwardError,
    QuorumError,
    RefusedError,
    WorkerLostError,
    WorkerNamedError,
)
from gradward._events import Event, Verdict
from gradward._version import __version__ as __version__

if TYPE_CHECKING:
    from gradward._aggregation import Rule, aggregate
    from gradward._collective import voting_group
    from gradward._guard import Guard
    from gradward._posture import check
    from gradward._privacy.making import make_private
    from gradward._protect import protect
    from gradward._server.worker import connect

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
    "Rule": "_aggregation",
    "aggregate": "_aggregation",
    "Guard": "_guard",
    "protect": "_protect",
    "connect": "_server.worker",
    "make_private": "_privacy.making",
    "voting_group": "_collective",
    "check": "_posture",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gradward' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"gradward.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
