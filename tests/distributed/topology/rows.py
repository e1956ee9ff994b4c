"""Made-up gradients, and a tree that judges them in one process."""

import torch

from gradward._core.aggregation.rows import Rows
from gradward._core.guard.settings import check_settings
from gradward._core.guard.step import StepInputs
from gradward._distributed.modes.tree.tree_aggregator import LocalTransport, TreeAggregator
from gradward._distributed.topology import tolerance
from gradward._distributed.topology.plans import parse_topology


def honest(steps, n, width=600, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(steps, n, width, generator=generator) + torch.randn(
        steps, 1, width, generator=generator
    )


def climb(steps, spec, hosts=None, rule="auto", f=None, momentum=0.0):
    n, topology = steps.shape[1], parse_topology(spec)
    root = topology.plan(list(hosts or "a" * n))
    engine = TreeAggregator(
        root,
        tolerance.fit_settings(check_settings(n, rule, f, "exclude", True, momentum, 0, {}), topology, root),
    )
    return carry_on(engine, steps), engine


def carry_on(engine, steps):
    updates = []
    for rows in steps:
        engine.transport = LocalTransport(rows)
        updates.append(engine.step(Rows.of([rows]), StepInputs()).update)
    return torch.stack(updates)
