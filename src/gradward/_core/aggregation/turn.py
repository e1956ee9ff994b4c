"""What a rule is told besides the rows."""

from dataclasses import dataclass

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import Floats, Indices


@dataclass(frozen=True)
class Turn:
    """One application of a rule. Vectors are as wide as the whole gradient, also on a shard."""

    f: int  # The most rows that may still be bad.
    senders: Indices  # The position, among all workers, of each row's sender.
    step: int = 0
    previous: torch.Tensor | None = None  # The last aggregate.
    reference: torch.Tensor | None = None  # A gradient computed on trusted data.
    weights: Floats | None = None  # What each row is worth, for the rules that take weights.

    def generator(self, seed: int) -> np.random.Generator:
        """Random numbers that are the same on every rank, and new at every step."""
        return np.random.default_rng([seed, self.step])
