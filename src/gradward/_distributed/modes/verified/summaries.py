"""The detector's summaries, which each rank reports of its own gradient, so that no owner can falsify them.

The price is that all ranks know the sketches' keys.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gradward._base.errors import unknown_version
from gradward._core import (
    CELLS,
    Engine,
    Flags,
    Floats,
    Indices,
    Rows,
    Sketcher,
    Summaries,
    Summariser,
    reading_state,
    values_at,
)

VERSION = 2
_LARGEST_ERROR = 6 * math.sqrt(2 / CELLS)  # Of a cosine between sketches, and far beyond chance.


class SelfSummariser(Summariser):
    """Gives the detector the summaries that the ranks report of their own gradients.

    Each shard has the key that its owner would use unverified, so the evidence is the same.
    """

    needs_distances = True
    gradient: Rows  # This rank's whole gradient in the present step,
    shards: Sequence[Sequence[torch.Tensor]]  # and the same by owner and then by bucket.
    line: Floats  # What this rank reports of it,
    reported: Floats  # and what all have.

    def __init__(self, keys: Sequence[bytes], shard: int) -> None:
        super().__init__(keys[shard])
        self.sketchers = [Sketcher(key, CELLS) for key in keys]

    def part(self, rows: Rows, sizes: Mapping[str, int], watched: torch.Tensor | Indices) -> torch.Tensor:
        """Nothing goes into the shards' sum. The verifier sends `line` instead."""
        assert isinstance(watched, np.ndarray)
        shards = (Rows.of([part[None] for part in parts]) for parts in self.shards)
        sketch = torch.stack([each(shard) for each, shard in zip(self.sketchers, shards, strict=True)]).sum(0)
        parts = sketch, self.tensor_sums(self.gradient, sizes), values_at(self.gradient, watched)
        self.line = torch.cat(parts, 1)[0].cpu().numpy()
        return sketch.new_empty(0)

    def read(self, table: Floats, rows: Rows, tensors: int, scale: float, batches: Floats) -> Summaries:
        summaries = super().read(self.reported.copy(), rows, tensors, scale, batches)
        return replace(summaries, refuted=_refuted(summaries, rows))


def _refuted(summaries: Summaries, rows: Rows) -> Flags:
    """The ranks whose sketches give other angles than the checked distances do, to most of the others."""
    unit, logs = rows.norms().typical_unit(), summaries.lengths
    lengths, distances = rows.norms().lengths(unit), rows.distances().squared(unit)
    with np.errstate(all="ignore"):
        exact = (lengths**2 + lengths[:, None] ** 2 - distances) / (2 * lengths * lengths[:, None])
        errors = np.abs(exact - summaries.directions @ summaries.directions.T)
        # An owner can get away with a slightly false distance. Unequal lengths magnify that in the cosine.
        wrong = errors > _LARGEST_ERROR * np.cosh(logs - logs[:, None])
    np.fill_diagonal(wrong, False)
    flags: Flags = wrong.sum(1) > (rows.n - 1) // 2
    return flags


def with_keys(state: dict[str, Any], summariser: SelfSummariser) -> dict[str, Any]:
    """`state` as any guard reads it, with the keys of all shards beside it."""
    return state | {
        "verified": {"version": VERSION, "keys": [each.key.hex() for each in summariser.sketchers]}
    }


def read_keys(state: Any, engine: Engine) -> list[bytes] | None:
    """The keys in `state`, if it has them for this placement of the ranks."""
    if not isinstance(state, Mapping) or "verified" not in state:
        return None
    with reading_state():
        kept = state["verified"]
        if kept["version"] not in range(1, VERSION + 1):
            raise unknown_version("This state's verified part", kept["version"], VERSION)
        if list(map(tuple, state["seats"])) != list(map(tuple, engine.roster.placements or ())):
            return None
        return [bytes.fromhex(key) for key, _ in zip(kept["keys"], range(engine.n), strict=True)]
