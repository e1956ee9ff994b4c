"""The detector's sketches, which every rank keeps whole, so that no owner can falsify another's past.

Each rank sketches its own row and tells all. The price is that all ranks know the keys.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradward._base.errors import ArtefactError
from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.rules.distance import FAR_RATIO, majority_distance
from gradward._core.arrays import Floats, lower_median, to_device
from gradward._core.detection.history import DeviationSketches, stored_fields
from gradward._core.detection.sketch import Sketcher
from gradward._core.guard.engine import Engine

VERSION = 1


class SharedSketcher(Sketcher):
    """Each shard has the key and the cells that its owner would use unverified: the same evidence."""

    def __init__(self, keys: Sequence[bytes], shard: int, cells: int) -> None:
        super().__init__(keys[shard], cells)
        self.shards = [Sketcher(key, cells) for key in keys]
        self.told = np.zeros((len(keys), len(keys) * cells))

    def of_own(self, shards: Sequence[Sequence[torch.Tensor]]) -> Floats:
        """What this rank tells of its gradient, which comes by owner and then by bucket."""
        rows = (Rows.of([part[None] for part in parts]) for parts in shards)
        return torch.cat([fold(row) for fold, row in zip(self.shards, rows, strict=True)]).cpu().numpy()

    def __call__(self, rows: Rows) -> torch.Tensor:
        """As told, but no further from the rest than the checked distances allow."""
        squares, told = rows.distances(), self.told[rows.index]
        unit = squares.typical_unit()
        reaches = majority_distance(squares.squared(unit))
        with np.errstate(all="ignore"):
            centre = np.sort(told, axis=0)[(len(told) - 1) // 2]
            limits = np.sqrt(FAR_RATIO * np.maximum(reaches, lower_median(reaches)))
            shares = (limits / np.linalg.norm(np.ldexp(told - centre, -unit), axis=1))[:, None]
            cut = centre + np.nan_to_num((told - centre) * shares, posinf=0, neginf=0)
        return to_device(np.where(shares >= 1, told, cut), rows.device)


def share(engine: Engine, keys: Sequence[bytes]) -> SharedSketcher:
    """Give the engine blank trails of all shards."""
    detector, cells = engine.detector, engine.detector.sketcher.cells
    with torch.inference_mode(False):
        detector.deviations = DeviationSketches.blank(engine.n, engine.n * cells)
    sketcher = detector.sketcher = SharedSketcher(keys, engine.shard, cells)
    return sketcher


def saved(state: dict[str, Any], sketcher: SharedSketcher, shard: int) -> dict[str, Any]:
    """`state` as any guard reads it, with the whole trails beside it."""
    whole, keys = state["trails"], [each.key.hex() for each in sketcher.shards]
    cells = slice(shard * sketcher.cells, (shard + 1) * sketcher.cells)
    own = {name: whole[name][..., cells].clone() for name in ("averages", "last")}
    own["echo"] = whole["echo"] / len(keys)
    return state | {"trails": own, "verified": {"version": VERSION, "keys": keys, "trails": whole}}


def read(state: Any, engine: Engine) -> tuple[list[bytes], DeviationSketches] | None:
    """The keys and the trails in `state`, if it has them for these very seats. All ranks find the same."""
    if not isinstance(state, Mapping) or "verified" not in state:
        return None
    try:
        kept = state["verified"]
        if kept["version"] != VERSION:
            raise ArtefactError(
                f"This state's verified part has version {kept['version']!r}, and this gradward reads "
                f"version {VERSION}. Upgrade gradward."
            )
        if list(map(tuple, state["seats"])) != list(map(tuple, engine.roster.seats or ())):
            return None
        with torch.inference_mode(False):
            trails = DeviationSketches.blank(engine.n, engine.n * engine.detector.sketcher.cells)
        for name, value in stored_fields(trails).items():
            if kept["trails"][name].shape != value.shape or not kept["trails"][name].isfinite().all():
                raise ValueError(f"{name} has the wrong shape, or is not finite")
            value.copy_(kept["trails"][name])
        return [bytes.fromhex(key) for key, _ in zip(kept["keys"], range(engine.n), strict=True)], trails
    except ArtefactError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ArtefactError(f"The guard's state is damaged ({error!r}). Load another checkpoint.") from error
