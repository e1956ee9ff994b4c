"""Puts a guard into a job."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradward._base.errors import ConfigError
from gradward._base.options import whole_number
from gradward._core.aggregation.kernels import kernels_for
from gradward._core.aggregation.rule import Rule
from gradward._core.guard.engine import Engine
from gradward._core.guard.outputs import Outputs, PathLike, check_outputs
from gradward._core.guard.settings import Action, Settings, check_settings
from gradward._core.privacy import account_of
from gradward._core.replay.settings import ReplayFunction, check_replay
from gradward._distributed import log_ranks as keepers
from gradward._distributed import preflight, private, redoing, switch
from gradward._distributed.adapters import fsdp_units as units
from gradward._distributed.adapters.ddp import DDPGuard
from gradward._distributed.adapters.fsdp import FSDPGuard
from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import meet
from gradward._distributed.job import GAPS, Job, JobGuard, close_guards_of, guard_to_extend
from gradward._distributed.modes.replay.mode import ReplayGuard
from gradward._distributed.modes.verified import mode as verified
from gradward._distributed.modes.verified.exchange import VerifiedExchange
from gradward._distributed.modes.verified.preflight import job_problems, settings_problems
from gradward._distributed.modes.voting.engine import VotingEngine
from gradward._distributed.modes.voting.groups import count_groups
from gradward._distributed.modes.voting.mode import VotingGuard, VotingMonitor
from gradward._distributed.optimizer_hooks import innermost
from gradward._distributed.store_exchange import StoreExchange

_KEYWORDS = (
    "replay",
    "replay_share",
    "replay_tolerance",
    "redundancy",
    "verify",
    "verify_every",
    "rollback",
    "snapshot_every",
)
_SNAPSHOTS, _SNAPSHOT_EVERY = 4, 100


@dataclass(frozen=True)
class Request:
    """The keywords of `protect`."""

    rule: Rule | str = "auto"
    f: int | None = None
    action: Action = "exclude"
    iid: bool = True
    momentum: float = 0.0
    seed: int | None = None
    verify_every: int | None = None
    run_dir: PathLike | None = None
    audit_key: PathLike | None = None
    heads_dir: PathLike | None = None
    on_event: object = None
    rollback: bool | int = False
    snapshot_every: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    verify: bool = False
    replay: ReplayFunction | None = None
    replay_share: float | None = None
    replay_tolerance: float | None = None
    redundancy: int = 1

    def settings(self, n: int) -> Settings:
        if self.verify_every is not None:
            whole_number("verify_every", self.verify_every, least=1)
        given = self.rule, self.f, self.action, self.iid, self.momentum, self.seed
        groups, checks = count_groups(n, self.redundancy), {}
        if replay := check_replay(self.replay, self.replay_share, self.replay_tolerance):
            checks["replay"] = {"share": replay.share, "tolerance": replay.tolerance}
        if voting := self.redundancy > 1:
            checks["redundancy"] = {"size": int(self.redundancy), "groups": groups, "tolerance": None}
        if problems := [*redoing.keyword_problems(bool(replay), voting, self.verify is True)]:
            raise preflight.refusal(problems)
        try:
            settings = check_settings(groups, *given, self.options, more_keywords=_KEYWORDS)
        except ConfigError as error:
            note = f" With redundancy={self.redundancy}, the rule's workers are the {groups} groups."
            raise ConfigError(f"{error}{note * voting}") from None
        settings = replace(settings, checks=checks)
        if settings.rule.needs_reference:
            raise ConfigError(
                "fltrust needs a trusted gradient, which no rank has. Use it with gradward.Guard."
            )
        if not isinstance(self.verify, bool):
            raise ConfigError(f"verify must be True or False, not {self.verify!r}.")
        if self.verify and (problems := [*settings_problems(settings)]):
            raise preflight.refusal(problems)
        return settings

    def outputs(self) -> Outputs:
        return check_outputs(self.run_dir, self.audit_key, self.heads_dir, self.on_event)

    def snapshots(self) -> tuple[int, int] | None:
        """How many are kept, and the steps between them."""
        keep = _SNAPSHOTS * self.rollback if isinstance(self.rollback, bool) else self.rollback
        if not (keep := whole_number("rollback", keep, least=0)):
            if self.snapshot_every is not None:
                raise ConfigError("snapshot_every is for the rollback's snapshots. Pass rollback=True too.")
            return None
        if self.action != "exclude":
            raise ConfigError(
                f"rollback changes the model and goes on training, which action={self.action!r} does not. "
                "Leave one of them out, and see guard.last_clean_checkpoint()."
            )
        every = _SNAPSHOT_EVERY if self.snapshot_every is None else self.snapshot_every
        return keep, whole_number("snapshot_every", every, least=1)


def protect_job(model: Any, optimizer: Any, request: Request, alone: bool = False) -> JobGuard:
    """`alone` says that a trainer runs in a single process, where it does not wrap the model."""
    model = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
    optimizers = (
        list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer] * (optimizer is not None)
    )
    sharded = (
        units.find_units(model) if isinstance(model, FSDPModule) and isinstance(model, nn.Module) else []
    )
    exchange = _exchange(model, sharded)
    alone &= not dist.is_initialized() or dist.get_world_size() == 1
    n, device = (exchange.size, exchange.device) if exchange else (1, torch.device("cpu"))

    problems: list[str] = []
    mode, settings = "on", Request().settings(1)
    outputs, snapshots, account = Outputs(), None, None
    try:
        mode = switch.read_mode()
        account = account_of(model)
        kernels_for(device)
        settings = redoing.settled(request.settings(n), model)
        problems += redoing.job_problems(settings, model, n)
        if account is not None:
            problems += private.problems(settings)
        outputs, snapshots = request.outputs(), request.snapshots()
    except ConfigError as error:
        problems.append(str(error))
    if mode == "watch":
        settings, snapshots = replace(settings, action="watch"), None
    verify = request.verify is True and mode == "on"
    if verify:
        problems += job_problems(model, optimizers, n)
    alike = settings, outputs.run_dir, snapshots, verify
    if not problems and (guard := guard_to_extend(model, optimizers, *alike)):
        return guard
    # GRADWARD_MODE=off skips validation, so that it works on any job.
    problems = [] if mode == "off" else [*problems, *_problems(model, optimizers, sharded, alone)]
    terms = {**settings.describe(), "mode": mode, "verify_every": request.verify_every}
    terms |= {"run_dir": outputs.run_dir is not None, "rollback": snapshots, "verify": verify}
    if mode == "off":
        terms, exchange = {"mode": mode}, exchange and StoreExchange(exchange)
    terms |= {"private": True} if account else {}
    handshake = meet(exchange, device, preflight.refusal(problems) if problems else terms, outputs)
    budgets = account and private.agree(account, exchange, handshake, None if mode == "off" else settings)
    if verify and exchange is not None:
        exchange = VerifiedExchange(exchange, handshake)

    module = model.module if isinstance(model, DistributedDataParallel) else model
    parameters = _parameters(model, sharded)
    sizes = {name: parameter.numel() for name, parameter in parameters.items()}
    engine = Engine(
        replace(settings, workers=handshake.workers),
        sizes or None,
        exchange.rank if exchange else 0,
        handshake.seats,
    )
    if "redundancy" in settings.checks and mode != "off":
        engine = redoing.voting_engine(settings, sizes, handshake, engine.shard, device)
    idle = mode == "off" or exchange is None or (bool(sharded) and n == 1)
    topology = "none" if idle else "fsdp" if sharded else "ddp"
    close_guards_of(parameters.values())
    gaps = [] if idle else [*(verified.GAPS if verify else GAPS)]
    shown = "verified" if verify else mode
    monitor = keepers.start_monitor(engine, outputs, handshake, exchange, shown, gaps, topology)
    switch.proclaim(mode, engine)
    if mode == "off":
        optimizers = [each for each in optimizers if hasattr(innermost(each), "_optimizer_step_pre_hooks")]
    else:
        engine.introduce()
    if isinstance(engine, VotingEngine):
        monitor = VotingMonitor(monitor.recorder, monitor.tracks)
    monitor.budgets = budgets or monitor.budgets
    job = Job(module, parameters, optimizers, handshake, mode, monitor, snapshots, account)
    if idle or exchange is None:
        return JobGuard(engine, job)
    if sharded:
        return FSDPGuard(engine, job, exchange, sharded)
    if isinstance(exchange, VerifiedExchange):
        return verified.VerifiedGuard(engine, job, exchange, model, request.verify_every)
    if isinstance(engine, VotingEngine):
        return VotingGuard(engine, job, exchange, model, request.verify_every)
    if request.replay is not None:
        return ReplayGuard(engine, job, exchange, model, request.verify_every, request.replay)
    return DDPGuard(engine, job, exchange, model, request.verify_every)


def _exchange(model: object, sharded: Sequence[units.Unit]) -> Exchange | None:
    if isinstance(model, DistributedDataParallel):
        return Exchange(model.process_group, model.device)
    if sharded and all(unit.is_one_dimensional for unit in sharded):
        return Exchange(sharded[0].process_group, sharded[0].group.device)
    return None


def _problems(model: Any, optimizers: list[Optimizer], sharded: list[units.Unit], alone: bool) -> list[str]:
    foreign = preflight.foreign_problems(model, optimizers)
    problems = [*(foreign or preflight.optimizer_problems(model, optimizers))]
    if isinstance(model, DistributedDataParallel):
        problems += [*preflight.ddp_problems(model), *preflight.parameter_problems(model.module)]
    elif sharded:
        problems += [*units.problems(model, sharded), *preflight.parameter_problems(model)]
    elif not alone and not foreign:
        problems.insert(0, preflight.unwrapped_problem(model))
    return problems


def _parameters(model: Any, sharded: list[units.Unit]) -> dict[str, torch.Tensor]:
    if isinstance(model, DistributedDataParallel) and hasattr(model, "reducer"):
        return preflight.reduced_parameters(model)
    if sharded:
        return units.sharded_parameters(model, sharded)
    named = model.named_parameters() if isinstance(model, nn.Module) else ()
    return {name: parameter for name, parameter in named if parameter.requires_grad}
