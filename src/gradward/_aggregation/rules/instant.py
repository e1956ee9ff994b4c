"""What `auto` does when it has one step and no history."""

import torch

from gradward._aggregation.rows import Rows
from gradward._aggregation.rules import coordinate, stages
from gradward._aggregation.turn import Turn


def auto(rows: Rows, turn: Turn) -> torch.Tensor:
    """Nearest-neighbour mixing and the trimmed mean, at the largest f that leaves a majority."""
    return coordinate.trimmed_mean(stages.nnm(rows, turn), turn)
