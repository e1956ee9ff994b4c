"""What training jobs do about faulty gradients without gradward: nothing, clipping, or Megatron's check."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradward._base.errors import ConfigError, unknown
from gradward._base.events import Event
from gradward._base.options import parse_call

UNDEFENDED = "mean"


class PlainMean:
    """Stock DDP: no screening, no detection."""

    name = UNDEFENDED
    needs_reference = False

    def step(self, gradients: Tensor, reference: Tensor | None) -> tuple[Tensor | None, Collection[int]]:
        return self.probe(gradients, reference), ()

    def probe(self, gradients: Tensor, reference: Tensor | None) -> Tensor:
        return gradients.mean(0)

    def named(self) -> Mapping[int, int]:
        return {}


@dataclass
class ClippedMean(PlainMean):
    """The mean, then `torch.nn.utils.clip_grad_norm_`."""

    name: str = field()
    max_norm: float = 1.0

    def probe(self, gradients: Tensor, reference: Tensor | None) -> Tensor:
        mean = gradients.mean(0)
        clipped: Tensor = mean * (self.max_norm / (mean.norm() + 1e-6)).clamp(max=1)
        return clipped


@dataclass
class MegatronCheck(PlainMean):
    """Megatron's check of each rank's bucket norm, with the whole gradient as one bucket.

    The step is dropped if a norm is not finite, or is `threshold` times the largest of that rank's first
    `samples` finite ones. The rank is reported, but never left out for good.
    """

    name: str = field()
    threshold: float = 10.0
    samples: int = 100
    events: tuple[Event, ...] = field(default=(), init=False)
    steps: int = field(default=0, init=False)
    seen: Tensor = field(default_factory=lambda: torch.zeros(()), init=False)
    largest: Tensor = field(default_factory=lambda: torch.zeros(()), init=False)

    def step(self, gradients: Tensor, reference: Tensor | None) -> tuple[Tensor | None, Collection[int]]:
        norms = gradients.norm(dim=1).cpu()
        failed = tuple(self._fails(norms).nonzero().flatten().tolist())
        learning = norms.isfinite() & (self.seen < self.samples)
        self.largest = torch.where(learning, norms.maximum(self.largest), self.largest)
        self.seen = self.seen + learning
        message = "A bucket's norm is not finite or unexpectedly large."
        self.events = (Event("outlier", self.steps, message, failed),) if failed else ()
        self.steps += 1
        return (None, range(len(gradients))) if failed else (gradients.mean(0), ())

    def probe(self, gradients: Tensor, reference: Tensor | None) -> Tensor:
        dropped = self._fails(gradients.norm(dim=1).cpu()).any()
        return torch.zeros_like(gradients[0]) if dropped else gradients.mean(0)

    def _fails(self, norms: Tensor) -> Tensor:
        return ~norms.isfinite() | ((self.seen >= self.samples) & (norms >= self.threshold * self.largest))


_BASELINES = {
    "clip_grad_norm": (ClippedMean, ("max_norm",)),
    "megatron": (MegatronCheck, ("threshold", "samples")),
}


def make_baseline(spec: str) -> PlainMean | None:
    """The baseline that `spec` names, such as `clip_grad_norm(max_norm=0.5)`, or None if it names none."""
    if spec == UNDEFENDED:
        return PlainMean()
    if spec.partition("(")[0].strip() not in _BASELINES:
        return None
    name, options = parse_call(spec)
    kind, known = _BASELINES[name]
    for key, value in options.items():
        if key not in known:
            raise unknown(f"option of {name}", key, known)
        if type(value) not in (int, float) or not value > 0:
            raise ConfigError(f"Option {key} of {name} must be a positive number, not {value!r}.")
    baseline: PlainMean = kind(spec, **options)
    return baseline
