"""A job with no global step: after each of its own, a rank mixes its weights with its neighbours'."""

import functools
import multiprocessing.util
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch.optim import Optimizer

from gradward._base.errors import ArtefactError, ConfigError, GradwardError
from gradward._base.torch_compat import is_norm_layer, stored_values
from gradward._core import Summary
from gradward._distributed.exchange import side_group
from gradward._distributed.hooks import parameters_of
from gradward._distributed.job import Job
from gradward._distributed.modes.base import UNREAD_OPTIMIZER, JobMode
from gradward._distributed.modes.gossip.connection import Connection, Message, close_connections
from gradward._distributed.modes.gossip.neighbourhood import Neighbourhood, mix_neighbours
from gradward._distributed.reducer import LONGEST_ACCUMULATION
from gradward._distributed.topology.plans import LEAST_MAJORITY, Graph
from gradward._distributed.topology.tolerance import TopologySummary, fit, warn_if_unprotected
from gradward._evidence import WriterIdentity, log_name


class GossipMode(JobMode):
    """Mixes this rank's weights with its neighbours' after each optimizer step. It knows no other rank."""

    usual_gaps = (
        "The initial weights, which DDP copies from rank 0 unless init_sync=False.",
        "Naming the sender of a small attack: its influence is bounded, but only large faults are named.",
        "Buffers and the optimizer's state: each rank keeps its own.",
        "A rank that crashes its neighbours with an oversized message, and anyone on the job's network.",
        "Collectives of the script's own, which wait for every rank.",
        UNREAD_OPTIMIZER,
    )

    def __init__(self, job: Job) -> None:
        topology, handshake, rank = job.checked.topology, job.handshake, job.rank
        assert topology is not None
        plan, settings, self._report = fit(
            topology, [placement.host for placement in handshake.placements], job.settings
        )
        graph, exchange = cast(Graph, plan), job.need_exchange()
        # Ascending on every rank, so that no two wait for each other.
        pairs = [side_group(exchange, handshake.token, sorted((rank, to))) for to in graph.neighbours[rank]]
        super().__init__(job, Neighbourhood(graph, rank, settings, job.model.sizes), str(topology))
        warn_if_unprotected(self.engine, self._report)
        self.guard.monitor.of_gradients = False
        self._parameters, self._deadline = list(job.model.parameters.values()), topology.deadline
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in self._parameters))
        self._connections = [Connection(pair, sum(job.model.sizes.values()), dtype) for pair in pairs]
        self._before: torch.Tensor | None = None  # The weights ahead of the optimizer step under way.
        self._dropped = False  # This step's gradient was not finite.
        norms = filter(is_norm_layer, job.model.module.modules())
        self._statistics = [each for part in norms for each in part.buffers(recurse=False)]
        self._last_good_statistics = [each.clone() for each in self._statistics]  # As of the last step.
        self._steps = self._protected = self._passes = 0
        self._missing: set[int] = set()
        self._leave = multiprocessing.util.Finalize(
            self, close_connections, (self._connections,), exitpriority=1
        )
        self.hooks.before_step, self.hooks.after_step = self._before_step, self._after_step

    def open_outputs(self) -> None:
        """Each rank sees other neighbours, so each keeps a log in a folder of its own."""
        outputs, handshake, rank = self.job.checked.outputs, self.job.handshake, self.job.rank
        if outputs:
            worker, folders = handshake.workers[rank], (outputs.run_dir, outputs.heads_dir)
            run_dir, heads_dir = (each and each / f"rank-{worker}" for each in folders)
            own = replace(outputs, run_dir=run_dir, heads_dir=heads_dir)
            me = handshake.rank_info(rank, True, outputs)
            writers = [WriterIdentity(log_name(worker), own.key)]
            self.guard.open(own, self.name, self.usual_gaps, me, writers, topology=self.topology)

    def summary(self) -> Summary:
        """`n` and `tolerance_left` are of this rank's neighbourhood; the worst placement is the job's."""
        engine, found = self.engine, super().summary()
        gone = self._missing - engine.roster.verdicts.keys()
        return TopologySummary(
            found | self._report,
            optimizer_steps=self._steps,
            protected_steps=self._protected,
            tolerance_left=max(found["tolerance_left"] - len(gone), 0),
            neighbours=list(engine.settings.workers[1:]),
            missing=list(engine.roster.names(sorted(self._missing))),
        )

    def observe(self, loss: Any, metric: Any, chance: Any, lower_is_better: Any) -> None:
        self.guard.observe(loss, metric, chance=chance, lower_is_better=lower_is_better)

    def vouch(self, state_dict: Mapping[str, Any] | None) -> str:
        raise ConfigError(
            "Under gossip every rank has weights of its own, so no majority can vouch for them."
        )

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        mine = list(self.engine.settings.workers)
        if isinstance(state_dict, Mapping) and state_dict.get("workers", mine) != mine:
            raise ArtefactError(
                f"This state is not from rank {mine[0]} with neighbours {mine[1:]}. Under gossip each rank "
                "has evidence of its own: save and load a state for each, or start with a fresh guard."
            )
        self.guard.load_state_dict(state_dict)

    def close(self) -> None:
        """The neighbours go on without this rank."""
        super().close()
        self._leave()

    def count_pass(self) -> None:
        """Called for each forward pass in training."""
        self._passes += 1
        if self._passes > LONGEST_ACCUMULATION:
            self.engine.roster.emit_once("no_optimizer", self.engine.steps, count=LONGEST_ACCUMULATION)

    def _weights(self) -> torch.Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self._parameters])

    def _before_step(self, optimizer: Optimizer, _: bool) -> None:
        """Drops a gradient that is not finite. In the optimizer's state it would spoil every later step."""
        if not self._leave.still_active():
            raise ConfigError("This rank has left the gossip, and would now train alone. Call close() last.")
        if self._before is None:  # A closure, or a call of the parent's step(), leads here again.
            self._before, self._dropped = self._weights(), False
        if getattr(optimizer, "found_inf", None) is not None:  # A GradScaler has the optimizer skip it.
            return
        gradients = (each.grad for each in parameters_of(optimizer) if each.grad is not None)
        if not all(stored_values(each).isfinite().all() for each in gradients):
            self._dropped = True
            for parameter in parameters_of(optimizer):
                parameter.grad = None

    def _after_step(self) -> None:
        before, self._before = self._before, None
        assert before is not None
        step, mine = self.engine.steps, self._weights()
        for now, last_good in zip(self._statistics, self._last_good_statistics, strict=True):
            if self._dropped:  # The batch that spoilt the gradient has usually spoilt these too.
                now.data.copy_(last_good)
            else:
                last_good.copy_(now)
        if self._dropped:  # So the neighbours leave this rank out, and count it as they would the gradient.
            mine.fill_(torch.nan)
        received = [Message(step, mine), *self._exchange_weights(Message(step, mine.cpu()))]
        in_step = np.array([message is not None and message.step == step for message in received])
        try:
            mixed, outcome = mix_neighbours(
                self.guard, before, [each.weights if each else None for each in received], in_step
            )
        except GradwardError:
            self._assign(before)
            raise
        self._assign(mixed)
        self._steps, self._passes = self._steps + 1, 0
        self._protected += int(outcome.present.sum() >= LEAST_MAJORITY)

    def _exchange_weights(self, mine: Message) -> list[Message | None]:
        for connection in self._connections:
            connection.send(mine)
        until, roster = time.monotonic() + self._deadline, self.engine.roster
        received = [connection.receive(mine.step, until) for connection in self._connections]
        before, self._missing = self._missing, {at for at, each in enumerate(received, 1) if each is None}
        for position in sorted(self._missing - before):
            connection = self._connections[position - 1]
            kind, what = "late", f"sent nothing for {self._deadline:g} s"
            if connection.ended:
                kind, what = (
                    ("lost", "died, or is out of reach") if connection.broken else ("departed", "has left")
                )
            message = f"At step {mine.step}, neighbour {roster.format_names([position])} {what}."
            roster.emit(
                kind, mine.step, f"{message} Rank {roster.format_names([0])} goes on without it.", [position]
            )
        return received

    @torch.no_grad()
    def _assign(self, weights: torch.Tensor) -> None:
        parts = weights.split([parameter.numel() for parameter in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.copy_(part.view(parameter.shape))
