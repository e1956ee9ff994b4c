"""`protect`, the one added line."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gradward._core import Action, PathLike, ReplayFunction, Rule
from gradward._distributed.adapters.trainers import accelerate, lightning, transformers
from gradward._distributed.adapters.trainers.callbacks import package_of
from gradward._distributed.adapters.trainers.mode import TRAINERS
from gradward._distributed.job_guard import JobGuard
from gradward._distributed.options import JobOptions, is_off
from gradward._distributed.set_up import PROTECTED, set_up_job
from gradward._evidence import OnEvent


def protect(
    model: object,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    rule: Rule | str = "auto",
    f: int | None = None,
    action: Action = "exclude",
    iid: bool | None = None,
    loader: object = None,
    momentum: float = 0.0,
    seed: int | None = None,
    scaler: torch.amp.GradScaler | None = None,
    topology: str | None = None,
    verify: bool = False,
    verify_every: int | None = None,
    replay: ReplayFunction | None = None,
    replay_share: float | None = None,
    replay_tolerance: float | None = None,
    redundancy: int = 1,
    run_dir: PathLike | None = None,
    audit_key: PathLike | None = None,
    heads_dir: PathLike | None = None,
    on_event: OnEvent = None,
    rollback: bool | int = False,
    snapshot_every: int | None = None,
    drain_dir: PathLike | None = None,
    restart: bool = False,
    **options: Any,
) -> JobGuard[Any]:
    """Make a DDP or FSDP2 job Byzantine-robust: a minority of faulty or hostile ranks cannot spoil it.

    Call it on every rank, with the same arguments, before the first backward pass.

    Args:
        model: The wrapped model, such as `accelerator.prepare` returns, or a pipeline's schedule. Or a
            Trainer of Lightning or Transformers that has yet to start: its checkpoints then hold the
            guard's state.
        optimizer: The one that trains the model, or a list of them. A Trainer supplies its own.
        rule: How the ranks' gradients become one update. `auto` is the plain mean until a rank looks bad.
        f: The most ranks that may be bad. Only some static rules need it.
        action: `exclude` leaves bad ranks out; `watch` names them, and trains exactly as plain DDP;
            `stop` raises `WorkerNamedError` on every rank when one is named.
        iid: Whether the ranks' data should be alike. If True, a rank that differs steadily is left out and
            named. If False, it keeps a bounded weight. By default the guard finds out, from the loader.
        loader: The job's `DataLoader` or sampler. By default the guard finds the one in use by itself.
        momentum: For static rules: aggregate each rank's running average with this decay, such as 0.9.
        seed: Makes the detector's secret keys, and so its close calls, repeatable. An attacker who knows
            the seed can hide from part of the evidence.
        scaler: The job's `GradScaler`. By default the guard finds the one in use by itself.
        topology: Under DDP, `hierarchical` aggregates within each host and then across hosts, `tree` does
            so to any depth, and `gossip` mixes weights between neighbours only. Options go in the name, as
            in `"tree(fanout=4)"`. Each withstands fewer bad ranks than the default: see `guard.summary()`.
        verify: Under DDP, also check each rank's share of the aggregation before the update is applied. A
            lie raises `WorkerNamedError` on every honest rank. Not all rules can be checked.
        verify_every: The steps between comparisons of DDP's replicas. By default 20 to 1,000, by the
            model's size.
        replay: Under DDP, a function of `(model, worker, step)` that returns that rank's loss at that step,
            or yields one for each micro-batch. Other ranks then recompute some gradients, and name a rank
            whose gradient is not what its batch gives. The guard seeds dropout.
        replay_share: The share of gradients that are audited, by default 0.1.
        replay_tolerance: How far a gradient may be from its replay, as a share of its length. By default
            0.001 for 32 or 64 bits on the CPU, and otherwise 0.01.
        redundancy: Under DDP, groups of this many ranks compute the same batch, and each group's majority
            stands. `gradward.voting_group` tells the sampler. `rule` and `f` are then about groups.
        run_dir: A folder for the audit log, which `gradward report` and `gradward audit verify` read.
        audit_key: A private key from `gradward keygen` to sign it with. By default a new one, never stored.
        heads_dir: A second folder, out of an intruder's reach, for copies of the log's signed heads.
        on_event: A function that takes each `Event`, a receiver from `gradward.live`, or a list of them.
        rollback: When a worker is named, return the model and optimizer to a snapshot from before it was
            suspect. True keeps 4 snapshots in each rank's host memory, and a number keeps that many.
        snapshot_every: The steps between those snapshots, by default 100.
        drain_dir: A shared folder, which gets a file under the name of each host with a newly named rank.
        restart: After such a host is listed, end the job at its next noted checkpoint, so that the launcher
            can restart it on other hosts. The backward pass after it raises `WorkerNamedError` on every rank.
        options: Options of the rule, such as `m` or `radius`.

    The guarantee covers any gradient values. It is void if half of the ranks are bad, if someone else
    can reach the job's network, if the environment sets GRADWARD_MODE to `watch` or `off`, or, without
    `verify`, if a rank alters this code or its messages. `guard.summary()` says what is in force.
    """
    job_options = JobOptions(
        rule=rule,
        f=f,
        action=action,
        iid=iid,
        loader=loader,
        momentum=momentum,
        seed=seed,
        scaler=scaler,
        topology=topology,
        verify=verify,
        verify_every=verify_every,
        replay=replay,
        replay_share=replay_share,
        replay_tolerance=replay_tolerance,
        redundancy=redundancy,
        run_dir=run_dir,
        audit_key=audit_key,
        heads_dir=heads_dir,
        on_event=on_event,
        rollback=rollback,
        snapshot_every=snapshot_every,
        drain_dir=drain_dir,
        restart=restart,
        rule_options=options,
    )
    given: Any = optimizer
    optimizers = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    # Trainers are known by their classes' modules, so that none is imported here. They take no topology.
    package = package_of(model, "Trainer") if topology is None or is_off() else None
    if package in lightning.CALLBACK_HOMES:
        return lightning.protect(model, optimizers, job_options, package)
    if package == "transformers":
        return transformers.protect(model, optimizers, job_options)
    if (state := accelerate.state_behind(optimizers)) is not None:
        return accelerate.protect(model, optimizers, job_options, state)
    return set_up_job(model, optimizers, options=job_options)


def running_guards() -> list[dict[str, Any]]:
    """The summary of each guard in this process, with the `f` that it was given."""
    modes = {guard.mode for guard in PROTECTED.values()}
    summaries = [{**mode.summary(), "f": mode.engine.settings.rule.f} for mode in modes]
    trainers = [{**mode.summary(), "f": mode.options.f} for mode in TRAINERS]
    return summaries + [each for each in trainers if each["mode"] == "waiting"]


def is_protected(model: nn.Module) -> bool:
    return any(id(parameter) in PROTECTED for parameter in model.parameters())
