"""Puts a guard with a topology into a DDP job."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradward._base.errors import ConfigError
from gradward._core.aggregation.kernels import kernels_for
from gradward._core.guard.base import open_recorder
from gradward._core.guard.engine import Engine
from gradward._core.guard.monitor import Monitor
from gradward._core.guard.outputs import Outputs
from gradward._distributed import JobGuard, Request, preflight, protect_job, switch
from gradward._distributed import log_ranks as keepers
from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import Handshake, meet
from gradward._distributed.hooks import MethodPatch
from gradward._distributed.job import Job, close_guards_of
from gradward._distributed.modes.topology import gossip as gossip_guard
from gradward._distributed.modes.topology import tolerance
from gradward._distributed.modes.topology import tree as tree_guard
from gradward._distributed.modes.topology.edge import WIRE_VERSION, Edge
from gradward._distributed.modes.topology.gossip import GossipGuard
from gradward._distributed.modes.topology.neighbourhood import Neighbourhood
from gradward._distributed.modes.topology.plans import Graph
from gradward._distributed.modes.topology.side_groups import side_group
from gradward._distributed.modes.topology.spec import Topology, parse_topology
from gradward._distributed.modes.topology.tree import TreeGuard, TreeMonitor
from gradward._distributed.modes.topology.tree_aggregator import TreeAggregator
from gradward._evidence.audit import WriterIdentity, log_name
from gradward._evidence.live import RankInfo


def protect_topology(model: Any, optimizer: Any, request: Request, spec: object) -> JobGuard | GossipGuard:
    model = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not isinstance(model, DistributedDataParallel):
        if switch.read_mode() == "off":
            return protect_job(model, optimizer, request)
        raise ConfigError(
            f"A topology needs a DistributedDataParallel model, not {type(model).__name__}. FSDP2 has an "
            "exchange of its own, and a Trainer wraps its model later: leave topology out for those."
        )
    exchange = Exchange(model.process_group, model.device)
    try:
        if (mode := switch.read_mode()) != "off":
            topology = parse_topology(spec)
            kernels_for(exchange.device)
            settings, outputs = request.settings(exchange.size), request.outputs()
            if problems := [*_keyword_problems(request, topology), *_problems(model, optimizers, topology)]:
                raise preflight.refusal(problems)
    except ConfigError as error:
        meet(exchange, exchange.device, error, Outputs())  # The other ranks must hear of it, or they wait.
        raise
    # Both of these promise plain DDP's training, which gossip is not.
    if mode == "off" or (mode == "watch" and topology.name == "gossip"):
        return protect_job(model, optimizer, request)
    settings = replace(settings, action="watch") if mode == "watch" else settings
    terms = {**settings.describe(), "mode": mode, "verify_every": request.verify_every}
    terms |= {"run_dir": outputs.run_dir is not None, "topology": str(topology), "wire": WIRE_VERSION}
    handshake = meet(exchange, exchange.device, terms, outputs)
    plan = topology.plan([seat.host for seat in handshake.seats])
    settings = tolerance.fitted(replace(settings, workers=handshake.workers), topology, plan)
    report = tolerance.report(topology, plan, settings)
    parameters = preflight.reduced_parameters(model)
    sizes, rank = {name: parameter.numel() for name, parameter in parameters.items()}, exchange.rank
    close_guards_of(parameters.values())

    if isinstance(plan, Graph):
        around, tensors = Neighbourhood(plan, rank, settings, sizes), list(parameters.values())
        dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
        # Ascending on every rank, so that no two wait for each other.
        pairs = [side_group(exchange, handshake.token, sorted((rank, to))) for to in plan.neighbours[rank]]
        monitor = _own_monitor(around, outputs, handshake, rank, str(topology))
        edges = [Edge(pair, sum(sizes.values()), dtype) for pair in pairs]
        _warn_if_open(around, report)
        return GossipGuard(around, monitor, model, tensors, optimizers, edges, topology.deadline, report)
    engine = TreeAggregator(plan, settings, sizes, rank, handshake.seats)
    monitor = keepers.start_monitor(
        engine, outputs, handshake, exchange, mode, [*tree_guard.GAPS], str(topology)
    )
    switch.proclaim(mode, engine)
    _warn_if_open(engine, report)
    job = Job(
        model.module,
        parameters,
        optimizers,
        handshake,
        mode,
        TreeMonitor(monitor.recorder, monitor.tracks),
        None,
    )
    return TreeGuard(engine, job, exchange, model, request.verify_every, report)


def _keyword_problems(request: Request, topology: Topology) -> Iterator[str]:
    if request.verify:
        yield f"verify checks one exchange among all ranks, which {topology.name} does not have. Choose one."
    if request.replay is not None or request.redundancy != 1:
        yield (
            f"replay and redundancy compare rows in one exchange among all ranks, which {topology.name} does "
            "not have. Leave them out, or the topology."
        )
    if request.rollback or request.snapshot_every is not None:
        yield (
            f"rollback needs verdicts on single ranks that all ranks share, and {topology.name} gives others "
            "too. Leave it out, and see guard.last_clean_checkpoint()."
        )
    if topology.name == "gossip":
        if request.action != "exclude":
            yield f"action={request.action!r} needs a step that all ranks share, unlike gossip. Drop it."
        if request.verify_every is not None:
            yield "verify_every compares replicas, and under gossip they differ. Leave it out."


def _problems(model: DistributedDataParallel, optimizers: list[Any], topology: Topology) -> Iterator[str]:
    yield from preflight.foreign_problems(model, optimizers) or preflight.optimizer_problems(
        model, optimizers
    )
    yield from (found := [*preflight.ddp_problems(model)])
    yield from preflight.parameter_problems(model.module)
    if not found and isinstance(vars(model).get("_pre_forward"), MethodPatch):
        yield "The model is protected already. Call protect() once, with a list of all its optimizers."
    if topology.name == "gossip":
        if model.static_graph:
            yield "DDP's static_graph reduces the first gradients over all ranks. Turn it off for gossip."
        if any(type(each).__name__ == "ZeroRedundancyOptimizer" for each in optimizers):
            yield "ZeroRedundancyOptimizer needs every rank at every step. Use a plain one for gossip."
        if any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.modules()):
            yield "SyncBatchNorm needs every rank at every step. Use plain BatchNorm for gossip."


def _warn_if_open(engine: Engine, report: dict[str, Any]) -> None:
    engine.introduce()
    if not report["tolerance"] and engine.n >= 3 and engine.settings.action != "watch":
        engine.roster.tell("no_majority", 0, f"THE JOB IS NOT PROTECTED. {tolerance.in_words(report)}")


def _own_monitor(engine: Engine, outputs: Outputs, handshake: Handshake, rank: int, topology: str) -> Monitor:
    """Under gossip no two ranks see the same, so each keeps a log in a folder of its own."""
    if not outputs:
        return Monitor()
    worker, host = handshake.workers[rank], handshake.seats[rank].host
    first_here = all(seat.host != host for seat in handshake.seats[:rank])
    place = RankInfo(handshake.token, worker, host, rank == 0, True, first_here, outputs.run_name)
    run_dir, heads_dir = (each and each / f"rank-{worker}" for each in (outputs.run_dir, outputs.heads_dir))
    own, signers = (
        replace(outputs, run_dir=run_dir, heads_dir=heads_dir),
        [WriterIdentity(log_name(worker), outputs.key)],
    )
    gaps = list(gossip_guard.GAPS)
    return Monitor(open_recorder(engine, own, place, signers, "collective", gaps, topology=topology), True)
