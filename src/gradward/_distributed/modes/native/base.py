"""What the native path's two modes share: one key for all ranks, and a step that is judged on summaries."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from gradward._core import Engine, Layout, OwnGradient, OwnSummary, PendingStep, Rows, StepInputs, Summariser
from gradward._distributed.exchange import Exchange
from gradward._distributed.reducer import Reducer


def share_key(engine: Engine, exchange: Exchange) -> None:
    """Sketches can be compared only under one key. No rank chooses it alone."""
    keys = exchange.all_gather_bytes(engine.summariser.sketcher.key)
    engine.summariser, engine.shares_key = Summariser(hashlib.sha256(b"".join(keys)).digest()), True


@contextlib.contextmanager
def stepping(
    reducer: Reducer,
    exchange: Exchange,
    width: int,
    summary: OwnSummary,
    extra: torch.Tensor,
    inputs: StepInputs,
    partners: Exchange | None = None,
) -> Iterator[PendingStep]:
    """`Reducer.stepping`, with the step's one exchange and its one wait for the device."""
    nothing = Rows.of([extra.new_empty((exchange.size, 0))], Layout((), width))
    own = OwnGradient(summary, exchange.all_gather, extra, partners.all_gather if partners else None)
    with reducer.stepping(nothing, replace(inputs, own=own)) as step:
        yield step
