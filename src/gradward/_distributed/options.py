"""The keywords of `protect`, and the environment variable with which an operator overrides them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from gradward._base.errors import ConfigError, unknown
from gradward._base.options import whole_number
from gradward._core import (
    Action,
    Outputs,
    PathLike,
    ReplayFunction,
    Rule,
    Settings,
    check_outputs,
    check_path,
    check_replay,
    check_settings,
)
from gradward._distributed.refusals import Features, conflicts, refusal, unverifiable_rule
from gradward._distributed.topology.plans import Topology, parse_topology
from gradward._distributed.topology.voting_groups import count_groups

_SWITCHES = ("on", "watch", "off")
_SNAPSHOTS, _SNAPSHOT_EVERY = 4, 100


def read_switch() -> str:
    """`GRADWARD_MODE`, which turns the guard down without a change to the script."""
    switch = os.environ.get("GRADWARD_MODE", "").strip().lower() or "on"
    if switch not in _SWITCHES:
        raise unknown("GRADWARD_MODE", switch, _SWITCHES)
    return switch


def is_off() -> bool:
    return read_switch() == "off"


@dataclass(frozen=True)
class CheckedOptions:
    """What valid keywords come to, for a job of a known size."""

    settings: Settings  # Under `redundancy` its workers are the groups.
    outputs: Outputs = field(default_factory=Outputs)
    snapshots: tuple[int, int] | None = None  # How many are kept for a rollback, and the steps between them.
    topology: Topology | None = None
    drain_dir: Path | None = None


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The keywords of `protect`, as the user gave them."""

    rule: Rule | str = "auto"
    f: int | None = None
    action: Action = "exclude"
    iid: bool | None = None
    loader: object = None
    momentum: float = 0.0
    seed: int | None = None
    scaler: torch.amp.GradScaler | None = None
    topology: str | None = None
    verify: bool = False
    verify_every: int | None = None
    replay: ReplayFunction | None = None
    replay_share: float | None = None
    replay_tolerance: float | None = None
    redundancy: int = 1
    run_dir: PathLike | None = None
    audit_key: PathLike | None = None
    heads_dir: PathLike | None = None
    on_event: object = None
    rollback: bool | int = False
    snapshot_every: int | None = None
    drain_dir: PathLike | None = None
    restart: bool = False
    rule_options: dict[str, Any] = field(default_factory=dict)

    def features(self) -> Features:
        """Those that the table of refused combinations knows."""
        chosen = {
            "verify": self.verify is True,
            "verify_every": self.verify_every is not None,
            "replay": self.replay is not None,
            "redundancy": self.redundancy != 1,
            "momentum": bool(self.momentum),
            "rollback": bool(self.rollback),
            "drain_dir": self.drain_dir is not None,
            "restart": self.restart is True,
            "watch": self.action == "watch",
            "stop": self.action == "stop",
        }
        features = {name: name for name, given in chosen.items() if given}
        if self.topology is not None:
            name = parse_topology(self.topology).name
            features |= {"topology": name, name: name}
        return features

    def check(self, n: int) -> CheckedOptions:
        """Raises `ConfigError` if the keywords are wrong, whatever the model."""
        if self.verify_every is not None:
            whole_number("verify_every", self.verify_every, least=1)
        if not isinstance(self.verify, bool):
            raise ConfigError(f"verify must be True or False, not {self.verify!r}.")
        if not isinstance(self.scaler, torch.amp.GradScaler | None):
            raise ConfigError(f"scaler must be the job's GradScaler, not {type(self.scaler).__name__}.")
        if not isinstance(self.loader, Iterable | None) or isinstance(
            self.loader, str | bytes | torch.Tensor
        ):
            raise ConfigError(
                f"loader must be the job's DataLoader or sampler, not {type(self.loader).__name__}."
            )
        settings, snapshots, features = self._settings(n), self._snapshots(), self.features()
        if problems := [*(unverifiable_rule(settings.rule) if self.verify else ()), *conflicts(features)]:
            raise refusal(problems)
        outputs = check_outputs(self.run_dir, self.audit_key, self.heads_dir, self.on_event)
        topology = None if self.topology is None else parse_topology(self.topology)
        return CheckedOptions(settings, outputs, snapshots, topology, self._drain_dir(outputs))

    def _drain_dir(self, outputs: Outputs) -> Path | None:
        if not isinstance(self.restart, bool):
            raise ConfigError(f"restart must be True or False, not {self.restart!r}.")
        if self.drain_dir is None:
            if self.restart:
                raise ConfigError("restart needs drain_dir too, which tells the launcher what to leave out.")
            return None
        folder = check_path("drain_dir", self.drain_dir)
        if any(each and each.is_relative_to(folder) for each in (outputs.run_dir, outputs.heads_dir)):
            raise ConfigError("Every name in drain_dir is taken for a host. Give it a folder of its own.")
        return folder

    def _settings(self, n: int) -> Settings:
        groups, checks = count_groups(n, self.redundancy), {}
        if replay := check_replay(self.replay, self.replay_share, self.replay_tolerance):
            checks["replay"] = {"share": replay.share, "tolerance": replay.tolerance}
        if voting := self.redundancy > 1:
            checks["redundancy"] = {"size": int(self.redundancy), "groups": groups, "tolerance": None}
        given = self.rule, self.f, self.action, self.iid, self.momentum, self.seed, self.rule_options
        keywords = tuple(name for name in vars(self) if name != "rule_options")
        try:
            settings = check_settings(groups, *given, more_keywords=keywords)
        except ConfigError as error:
            note = f" With redundancy={self.redundancy}, the rule's workers are the {groups} groups."
            raise ConfigError(f"{error}{note * voting}") from None
        if settings.rule.needs_reference:
            raise ConfigError(
                "fltrust needs a trusted gradient, which no rank has. Use it with gradward.Guard."
            )
        return replace(settings, checks=checks)

    def _snapshots(self) -> tuple[int, int] | None:
        keep = _SNAPSHOTS * self.rollback if isinstance(self.rollback, bool) else self.rollback
        if not (keep := whole_number("rollback", keep, least=0)):
            if self.snapshot_every is not None:
                raise ConfigError("snapshot_every is for the rollback's snapshots. Pass rollback=True too.")
            return None
        every = _SNAPSHOT_EVERY if self.snapshot_every is None else self.snapshot_every
        return keep, whole_number("snapshot_every", every, least=1)
