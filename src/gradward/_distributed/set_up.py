"""Checks a job, and puts a guard, an adapter and a mode together for it."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from gradward._base.errors import ConfigError
from gradward._base.torch_compat import check_torch, takes_step_hooks, uncompiled
from gradward._core import Settings, account_of, default_tolerance, kernels_for
from gradward._distributed.adapters.base import Adapter
from gradward._distributed.adapters.ddp import DDPAdapter
from gradward._distributed.adapters.deepspeed import DeepSpeedAdapter
from gradward._distributed.adapters.first_fsdp import FirstFSDPAdapter
from gradward._distributed.adapters.flat import FlatAdapter
from gradward._distributed.adapters.fsdp import FSDPAdapter
from gradward._distributed.adapters.megatron import MegatronAdapter
from gradward._distributed.adapters.pipeline import PipelineAdapter
from gradward._distributed.adapters.replicate import ReplicateAdapter
from gradward._distributed.exchange import StoreExchange
from gradward._distributed.handshake import agree_on_privacy, shake_hands
from gradward._distributed.hooks import innermost, is_zero_redundancy, parameters_of
from gradward._distributed.job import Job
from gradward._distributed.job_guard import JobGuard
from gradward._distributed.mesh import Replica
from gradward._distributed.modes.base import JobMode
from gradward._distributed.modes.gossip.connection import WIRE_VERSION
from gradward._distributed.modes.gossip.mode import GossipMode
from gradward._distributed.modes.native.flat import FlatMode
from gradward._distributed.modes.native.replicated import NativeReplicatedMode
from gradward._distributed.modes.native.sharded import NativeShardedMode
from gradward._distributed.modes.plain import PlainMode
from gradward._distributed.modes.plain_sharded import PlainShardedMode
from gradward._distributed.modes.replay.mode import ReplayMode
from gradward._distributed.modes.tree.mode import TreeMode
from gradward._distributed.modes.verified.mode import VerifiedMode
from gradward._distributed.modes.voting.mode import VotingMode
from gradward._distributed.options import CheckedOptions, JobOptions, read_switch
from gradward._distributed.refusals import (
    Features,
    conflicts,
    framework_problems,
    optimizer_problems,
    refusal,
)

_ADAPTERS: tuple[type[Adapter], ...] = (
    DDPAdapter,
    ReplicateAdapter,
    FSDPAdapter,
    PipelineAdapter,
    FirstFSDPAdapter,
    DeepSpeedAdapter,
    MegatronAdapter,
    Adapter,
)
# For whole replicas, by the keyword that asks for it. The first that is in force counts.
_MODES: dict[str, type[JobMode]] = {
    "gossip": GossipMode,
    "topology": TreeMode,
    "verify": VerifiedMode,
    "redundancy": VotingMode,
    "replay": ReplayMode,
}
# By each protected parameter's id. A weak reference to the parameter itself would break `module.to()`.
PROTECTED: "weakref.WeakValueDictionary[int, JobGuard[JobMode]]" = weakref.WeakValueDictionary()


def set_up_job(
    model: object, optimizers: Sequence[Any], *, options: JobOptions, alone: bool = False
) -> JobGuard[JobMode]:
    """Call it on every rank at once. If any rank has a problem or other settings, all raise.

    `alone` says that a trainer runs in a single process, where it does not wrap the model.
    """
    if (inner := getattr(model, "_forward_module", None)) is not None:  # From Lightning Fabric's setup().
        model, alone = inner, True
    model = uncompiled(model)
    adapter, problems = _adapter_for(model)
    exchange, optimizers, torch_fits = adapter.exchange(), adapter.optimizers(optimizers), not problems
    n, device = (exchange.size, exchange.device) if exchange else (1, torch.device("cpu"))
    if (mesh := adapter.mesh()) is not None and len(mesh.data) < n:
        n = len(mesh.data)
    else:
        mesh = None
    alone &= not dist.is_initialized() or dist.get_world_size() == 1

    switch, checked, features, account = "on", JobOptions().check(1), dict[str, str](), None
    try:
        switch, account = read_switch(), account_of(model)
        kernels_for(device)
        checked, features = _in_force(options, n, model, switch)
    except ConfigError as error:
        problems.append(str(error))
    if torch_fits:
        found = _features(adapter, optimizers, n, private=account is not None)
        static = {} if _is_native(checked.settings) else {"all_to_all": checked.settings.rule.name}
        private = {"private": "make_private()"} if account else {}
        problems += conflicts(features | static | private, found)
    if not problems and (guard := _extended(model, optimizers, checked, features)):
        guard.mode.hooks.scale.given = options.scaler or guard.mode.hooks.scale.given
        return guard
    if torch_fits:
        problems += _model_problems(model, optimizers, adapter, alone)

    terms: dict[str, Any] = {"mode": switch, "private": account is not None}
    if switch == "off":  # It skips validation and runs no collective, so that it works on any job.
        problems, exchange = [], exchange and StoreExchange(exchange)
        optimizers = [each for each in optimizers if takes_step_hooks(innermost(each))]
    else:
        terms |= _terms(checked, features) | {"verify_every": options.verify_every}
    handshake = shake_hands(exchange, device, refusal(problems) if problems else terms, checked.outputs)
    settings = None if switch == "off" else checked.settings
    facts = adapter.facts()
    job = Job(
        model=facts,
        replica=Replica(mesh, exchange, facts.sizes) if mesh and exchange and switch != "off" else None,
        optimizers=optimizers,
        exchange=exchange,
        handshake=handshake,
        switch=switch,
        options=options,
        checked=checked,
        features=features,
        protected=PROTECTED,
        account=account,
        budgets=agree_on_privacy(account, exchange, handshake, settings) if account else None,
    )
    return _start(job, adapter)


def _adapter_for(model: object) -> tuple[Adapter, list[str]]:
    """Under a torch that it does not know, an adapter must not even look at the model."""
    kind = next(each for each in _ADAPTERS if each.accepts(model))
    try:
        check_torch(kind.torch_parts)
    except ConfigError as error:
        return Adapter(model), [str(error)]
    return kind(model), []


def _in_force(
    options: JobOptions, n: int, model: object, switch: str
) -> tuple[CheckedOptions, dict[str, str]]:
    """The options, less what GRADWARD_MODE overrides."""
    if switch == "off":
        options = replace(options, topology=None)
    checked, features = options.check(n), dict(options.features())
    settings = _with_tolerance(checked.settings, model)
    if switch == "on":
        return replace(checked, settings=settings), features
    # Both other values promise the framework's own training, which verified mode and gossip do not give.
    for name in ("verify", "gossip", "topology") if "gossip" in features else ("verify",):
        features.pop(name, None)
    if switch == "watch":
        settings, checked = replace(settings, action="watch"), replace(checked, snapshots=None)
    topology = checked.topology if "topology" in features else None
    return replace(checked, settings=settings, topology=topology), features


def _with_tolerance(settings: Settings, model: object) -> Settings:
    """With the tolerance for replays and votes that suits the model, where the user has given none."""
    usual = default_tolerance(model.parameters() if isinstance(model, nn.Module) else ())
    checks = {
        name: {**terms, "tolerance": usual} if terms["tolerance"] is None else terms
        for name, terms in settings.checks.items()
    }
    return replace(settings, checks=checks)


def _features(adapter: Adapter, optimizers: Sequence[Any], n: int, private: bool) -> Features:
    found = {
        "private": private,
        "zero_redundancy": any(map(is_zero_redundancy, optimizers)),
        "under_3_ranks": n < 3,
        "over_64_ranks": n > 64,
    }
    return {**adapter.features(), **{name: str(n) for name, holds in found.items() if holds}}


def _model_problems(model: object, optimizers: Sequence[Any], adapter: Adapter, alone: bool) -> list[str]:
    frameworks = [] if isinstance(adapter, FlatAdapter) else framework_problems(model, optimizers)
    problems = frameworks or [*optimizer_problems(model, optimizers)]
    if type(adapter) is not Adapter:
        return [*problems, *adapter.problems()]
    return problems if alone or frameworks else [*adapter.problems(), *problems]


def _terms(checked: CheckedOptions, features: Features) -> dict[str, Any]:
    """What must be the same on every rank."""
    terms = {**checked.settings.describe(), "run_dir": checked.outputs.run_dir is not None}
    terms |= {"rollback": checked.snapshots, "verify": "verify" in features}
    terms |= {name: True for name in ("drain_dir", "restart") if name in features}
    return terms | ({"topology": str(checked.topology), "wire": WIRE_VERSION} if checked.topology else {})


def _guards_of(parameters: Iterable[torch.Tensor]) -> list[JobGuard[JobMode]]:
    guards = (PROTECTED.get(id(parameter)) for parameter in parameters)
    return list(dict.fromkeys(guard for guard in guards if guard is not None))


def _extended(
    model: object, optimizers: Sequence[Optimizer], checked: CheckedOptions, features: Features
) -> JobGuard[JobMode] | None:
    """The model's guard, now also on `optimizers`, if they are new to it and all else is the same."""
    guards = _guards_of(model.parameters()) if isinstance(model, nn.Module) else []
    guard = next((each for each in guards if each.mode.reduces), None)
    if guard is None or checked.topology or not guard.adapter.wraps(model):
        return None
    job, earlier = guard.mode.job, guard.mode.hooks.optimizers
    if _terms(job.checked, job.features) != _terms(checked, features):
        return None
    if job.checked.outputs.run_dir != checked.outputs.run_dir:
        return None
    if [*optimizer_problems(model, optimizers)] or any(innermost(each) in earlier for each in optimizers):
        return None
    taken = {id(parameter) for each in optimizers for parameter in parameters_of(innermost(each))}
    kept = [each for each in earlier if taken.isdisjoint(map(id, parameters_of(each)))]
    guard.mode.use_optimizers([*kept, *optimizers])
    return guard


def _is_native(settings: Settings) -> bool:
    return settings.action == "watch" or (settings.rule.name in ("auto", "mean") and not settings.momentum)


def _mode_for(job: Job) -> type[JobMode]:
    if job.switch == "off" or job.exchange is None:
        return JobMode
    native = _is_native(job.checked.settings)
    if job.model.shards or job.model.flat:
        if len(job.settings.workers) == 1:
            return JobMode
        return FlatMode if job.model.flat else NativeShardedMode if native else PlainShardedMode
    usual = NativeReplicatedMode if native else PlainMode
    return next((mode for keyword, mode in _MODES.items() if keyword in job.features), usual)


def _start(job: Job, adapter: Adapter) -> JobGuard[JobMode]:
    # A model that is wrapped anew no longer passes through its earlier guard, whose log may be wanted again.
    earlier = _guards_of(job.model.parameters.values())
    for each in earlier:
        each.close()
    mode = _mode_for(job)(job)
    for each in earlier:
        each.mode.remove_hooks()
        each.adapter.detach()
    guard = mode.hooks.owner = JobGuard(mode, adapter)
    mode.guard.monitor.close_with(guard)
    PROTECTED.update(dict.fromkeys(map(id, job.model.parameters.values()), guard))
    adapter.attach(mode)
    return guard
