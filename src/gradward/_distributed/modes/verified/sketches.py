"""The detector's sketches, which every rank keeps whole, so that no owner can falsify another's past.

Each rank sketches its own gradient and sends that to all. The price is that all ranks know the keys.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradward._base.errors import unknown_version
from gradward._core import (
    FAR_RATIO,
    DeviationSketches,
    Engine,
    Floats,
    Rows,
    Sketcher,
    lower_median,
    majority_distance,
    reading_state,
    stored_fields,
    to_device,
)

VERSION = 1


class SharedSketcher(Sketcher):
    """Gives the detector the sketches that the ranks report of their own gradients.

    Each shard has the key and the cells that its owner would use unverified, so the evidence is the same.
    """

    def __init__(self, keys: Sequence[bytes], shard: int, cells: int) -> None:
        super().__init__(keys[shard], cells)
        self.shards = [Sketcher(key, cells) for key in keys]
        self.reported = np.zeros((len(keys), len(keys) * cells))

    def sketch_own(self, shards: Sequence[Sequence[torch.Tensor]]) -> Floats:
        """The sketch that this rank reports of its gradient, which comes by owner and then by bucket."""
        rows = (Rows.of([part[None] for part in parts]) for parts in shards)
        return (
            torch.cat([sketcher(row) for sketcher, row in zip(self.shards, rows, strict=True)]).cpu().numpy()
        )

    def __call__(self, rows: Rows) -> torch.Tensor:
        """As reported, but no further from the rest than the checked distances allow."""
        squares, reported = rows.distances(), self.reported[rows.index]
        unit = squares.typical_unit()
        reaches = majority_distance(squares.squared(unit))
        with np.errstate(all="ignore"):
            centre = np.sort(reported, axis=0)[(len(reported) - 1) // 2]
            limits = np.sqrt(FAR_RATIO * np.maximum(reaches, lower_median(reaches)))
            shares = (limits / np.linalg.norm(np.ldexp(reported - centre, -unit), axis=1))[:, None]
            cut = centre + np.nan_to_num((reported - centre) * shares, posinf=0, neginf=0)
        return to_device(np.where(shares >= 1, reported, cut), rows.device)


def share_sketches(engine: Engine, keys: Sequence[bytes]) -> SharedSketcher:
    """Give the engine blank sketches that cover all shards."""
    detector, cells = engine.detector, engine.detector.sketcher.cells
    with torch.inference_mode(False):
        detector.deviations = DeviationSketches.blank(engine.n, engine.n * cells)
    sketcher = detector.sketcher = SharedSketcher(keys, engine.shard, cells)
    return sketcher


def with_shared_sketches(state: dict[str, Any], sketcher: SharedSketcher, shard: int) -> dict[str, Any]:
    """`state` as any guard reads it, with the sketches of all shards beside it."""
    whole, keys = state["trails"], [each.key.hex() for each in sketcher.shards]
    cells = slice(shard * sketcher.cells, (shard + 1) * sketcher.cells)
    own = {name: whole[name][..., cells].clone() for name in ("averages", "last")}
    own["echo"] = whole["echo"] / len(keys)
    return state | {"trails": own, "verified": {"version": VERSION, "keys": keys, "trails": whole}}


def read_shared_sketches(state: Any, engine: Engine) -> tuple[list[bytes], DeviationSketches] | None:
    """The keys and the sketches in `state`, if it has them for this placement of the ranks."""
    if not isinstance(state, Mapping) or "verified" not in state:
        return None
    with reading_state():
        kept = state["verified"]
        if kept["version"] != VERSION:
            raise unknown_version("This state's verified part", kept["version"], VERSION)
        if list(map(tuple, state["seats"])) != list(map(tuple, engine.roster.placements or ())):
            return None
        with torch.inference_mode(False):
            deviations = DeviationSketches.blank(engine.n, engine.n * engine.detector.sketcher.cells)
        for name, value in stored_fields(deviations).items():
            if kept["trails"][name].shape != value.shape or not kept["trails"][name].isfinite().all():
                raise ValueError(f"{name} has the wrong shape, or is not finite")
            value.copy_(kept["trails"][name])
        return [bytes.fromhex(key) for key, _ in zip(kept["keys"], range(engine.n), strict=True)], deviations
