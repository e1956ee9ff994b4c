"""ByzFL, the peer that the benchmarks run beside gradward."""

import importlib
import importlib.util
import sys
from collections.abc import Collection, Mapping
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

import gradward

# The pipelines by name, and whether each begins with ARC.
PEERS = {"peer": False, "peer_arc": True}


def load_byzfl() -> ModuleType:
    """ByzFL's `aggregators` module, with its rules and its pre-aggregators.

    The package's own `__init__` imports torchvision, which the rules do not need, so it is never run.
    """
    if "byzfl" not in sys.modules:
        spec = importlib.util.find_spec("byzfl")
        if spec is None:
            raise SystemExit("This benchmark needs ByzFL: pip install --no-deps byzfl==0.0.11")
        sys.modules["byzfl"] = importlib.util.module_from_spec(spec)
    return importlib.import_module("byzfl.aggregators")


class Peer:
    """An arena defence: worker momentum, then ByzFL's own NNM and trimmed mean, told the true f.

    `peer_arc` puts ByzFL's adaptive robust clipping (ARC) before NNM.
    """

    needs_reference = False

    def __init__(self, f: int, name: str = "peer", beta: float = 0.9) -> None:
        byzfl = load_byzfl()
        self.f, self.name, self.beta = f, name, beta
        self.clip = byzfl.ARC(f) if PEERS[name] else None
        self.mix, self.trim = byzfl.NNM(f), byzfl.TrMean(f)
        self.momenta: Tensor | None = None

    def step(self, rows: Tensor, reference: Tensor | None) -> tuple[Tensor, Collection[int]]:
        self.momenta = self._advanced(rows)
        # ByzFL is four times as fast on arrays as on tensors.
        return torch.from_numpy(self.trim(self.mix(self._clipped(self.momenta).numpy()))), ()

    def probe(self, rows: Tensor, reference: Tensor | None) -> Tensor:
        """NNM and the trimmed mean in gradward's kernels: a search asks twelve times a step."""
        return gradward.aggregate(self._clipped(self._advanced(rows)), "nnm+trimmed_mean", f=self.f)

    def _clipped(self, momenta: Tensor) -> Tensor:
        if self.clip is None:
            return momenta
        # ARC writes to its input, and the workers' momenta must stay unclipped.
        with np.errstate(all="ignore"):
            return torch.from_numpy(self.clip(momenta.numpy().copy()))

    def named(self) -> Mapping[int, int]:
        return {}

    def _advanced(self, rows: Tensor) -> Tensor:
        if not self.beta:
            return rows
        fresh = rows * (1 - self.beta)
        return fresh if self.momenta is None else fresh.add_(self.momenta, alpha=self.beta)
