"""What a rank says of itself: how it uses the model, and the files that it has noted."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Flags, Indices, to_device
from gradward._core.detection.attribution import used_parameters
from gradward._distributed.metadata import MetadataQueue
from gradward._distributed.usage import Usage

_MOST_LOOKUPS = 1e30


class OwnUsage(Usage):
    """An owner that answered for the others could deny an honest rank its excuse, and so get it named."""

    row: Rows  # This rank's whole gradient, in the present step.

    def _touched(self, rows: Rows, workers: Indices) -> Flags:
        mine = used_parameters(self.row, self._sizes)[:, 0].tobytes()
        flags: Flags = np.array([list(bits) for bits in self._exchange.all_gather_bytes(mine)], bool)[
            workers
        ].T
        return flags

    def _counts(self, workers: Indices) -> tuple[torch.Tensor, int]:
        counts = self._exchange.all_gather(self._lookups).nan_to_num(0).clamp(0, _MOST_LOOKUPS)
        return counts[to_device(workers, counts.device)].double(), 0

    def _total(self, part: torch.Tensor) -> torch.Tensor:
        return part


class CheckedMetadataQueue(MetadataQueue):
    """Drops all but notes of files, so that a liar cannot end the job or forge an event with a letter."""

    @staticmethod
    def _open(parcel: bytes) -> Iterator[Any]:
        for line in parcel.rstrip().splitlines():
            try:
                letter = json.loads(line)
            except (ValueError, RecursionError):
                continue
            match letter:
                case [
                    "checkpoint" | "manifest" as kind,
                    int(step),
                    {"path": str(path), "sha256": str() | None as sha, "bytes": int() | None as size},
                ] if 0 <= step < 2**63:
                    yield kind, step, {"path": path, "sha256": sha, "bytes": size}
