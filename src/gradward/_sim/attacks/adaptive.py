"""The attacker that has read `auto`'s code."""

import hashlib
import math
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gradward._core.aggregation.rows import Rows
from gradward._core.detection.detector import Assessment, Detector
from gradward._core.detection.history import LONGEST, SLOW
from gradward._sim.attacks.base import Tactic, View, lengths

# Of the level at which a worker is left out. The keys are unknown and the evidence lags, so aiming higher
# gets the rows left out more often, and does no more harm.
AIM = 0.7
FIRST_PUSH, TRIM, BACK_OFF = 0.08, 0.008, 0.85


@dataclass(kw_only=True)
class Adaptive(Tactic):
    """mu plus a shared bias, as large as a private copy of the detector lets it be, under cover of noise.

    The copy has the real thresholds and a key of its own. The cover is each attacker's true noise less
    that of two steps ago: it cancels over time, so the whole allowance for drift goes to the bias; it does
    not repeat from step to step; and it is as long as the detector will credit, which widens that allowance.
    This one pushes along sigma, as `alie` does.
    """

    shadow: Detector | None = field(default=None, init=False, repr=False)
    noises: deque[Tensor] = field(default_factory=lambda: deque(maxlen=3), init=False, repr=False)
    push: float = field(default=FIRST_PUSH, init=False, repr=False)
    level: float = field(default=0.0, init=False, repr=False)

    def direction(self, view: View) -> Tensor:
        return -view.std

    def forge(self, view: View) -> Tensor:
        spread, direction = float(lengths(view.honest - view.mean).median()), self.direction(view)
        if view.n < 3 or not 0 < spread * float(direction.norm()) < math.inf:
            return view.own
        self.noises.append(view.own - view.mean)
        cover = self.noises[-1] - self.noises[0] if len(self.noises) == 3 else self.noises[-1]
        cover = cover * (LONGEST * spread / lengths(cover).clamp_min(1e-30))[:, None]
        push = self.push if self.level < BACK_OFF else 0.0
        rows = view.mean + cover + direction * (push * spread / float(direction.norm()))
        if rows.isfinite().all():
            self.level = max(float(sign.level[-view.f :].max()) for sign in self._observe(view, rows).signs)
            self.push *= math.exp(TRIM * max(AIM - self.level, -1))
        return rows

    def _observe(self, view: View, forged: Tensor) -> Assessment:
        if self.shadow is None:
            self.shadow = Detector(
                view.n, iid=True, key=hashlib.sha256(f"guess {self.seed}".encode()).digest()
            )
        products = self.shadow.products(forged.device).cpu().numpy()
        rows = Rows.of([torch.cat([view.honest, forged])])
        seen = self.shadow.assess(rows, np.arange(view.n), products)
        self.shadow.learn(rows, seen, view.step)
        return seen


@dataclass(kw_only=True)
class AdaptiveReverse(Adaptive):
    """The same, pushing against the way that training has lately been going."""

    trend: Tensor | None = field(default=None, init=False, repr=False)

    def direction(self, view: View) -> Tensor:
        self.trend = view.mean if self.trend is None else view.mean.lerp(self.trend, SLOW)
        return -self.trend
