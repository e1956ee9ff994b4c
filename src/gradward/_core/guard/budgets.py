"""The privacy budgets that workers report having spent. Nobody else can check those figures."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from gradward._base.events import Event, Worker
from gradward._base.text import plural
from gradward._core.guard.statistics import short

FIELDS = ("epsilon", "budget", "delta", "noise")
# A worker whose noise differs from the typical by more than this factor may be left out for it.
MOST_UNEQUAL = 1.5
GAP = (
    "Privacy of the data sets' sizes, of a step's timing, and of whatever the script sends or observes "
    "besides the gradients and the loss."
)
_REPORT_EVERY, _LARGEST = 100, 1e30

Claim = dict[str, float]


def claim_from(fields: object) -> Claim | None:
    """None unless `fields` has all of a claim's numbers."""
    with contextlib.suppress(TypeError, KeyError):
        values = {name: fields[name] for name in FIELDS}  # type: ignore[index]
        if all(type(value) in (int, float) and 0 <= value < _LARGEST for value in values.values()):
            return {name: short(value) for name, value in values.items()}
    return None


def describe_claims(claims: Sequence[Mapping[str, Any]]) -> str:
    most = max(claims, key=lambda claim: claim["epsilon"])
    return (
        f"Differential privacy on {plural(len(claims), 'worker')}. The most spent is epsilon "
        f"{most['epsilon']:.3g} of {most['budget']:g}, at delta {most['delta']:g}."
    )


class Budgets:
    """Keeps each private worker's latest claim of its epsilon, and makes the `privacy` events."""

    def __init__(self) -> None:
        self._claims: dict[Worker, Claim] = {}  # Replaced whole, since a server reads it on another thread.
        self._reported: list[dict[str, Any]] = []

    def record(self, worker: Worker, fields: object) -> None:
        """Take a worker's claim. One that is malformed is ignored, and None withdraws the last."""
        if (claim := claim_from(fields)) is not None:
            self._claims = self._claims | {worker: claim}
        elif fields is None and worker in self._claims:  # It has rejoined without differential privacy.
            self._claims = {name: each for name, each in self._claims.items() if name != worker}

    def update(self, epsilons: Mapping[Worker, float]) -> None:
        self._claims = {
            worker: claim_from(claim | {"epsilon": epsilons.get(worker)}) or claim
            for worker, claim in self._claims.items()
        }

    def listed(self) -> list[dict[str, Any]]:
        return [{"worker": worker, **claim} for worker, claim in self._claims.items()]

    def summary(self) -> dict[str, Any]:
        return {"privacy": claims} if (claims := self.listed()) else {}

    def unequal(self, workers: tuple[Worker, ...]) -> list[int]:
        """The positions of those whose noise is far from the typical worker's."""
        claims = self._claims
        noises = [claims[worker]["noise"] if worker in claims else 0 for worker in workers]
        typical = sorted(noises)[(len(noises) - 1) // 2]
        return [
            at for at, noise in enumerate(noises) if max(noise, typical) > MOST_UNEQUAL * min(noise, typical)
        ]

    def is_due(self, step: int) -> bool:
        return bool(self._claims) and (not self._reported or step % _REPORT_EVERY == 0)

    def event_if_changed(self, step: int) -> Event | None:
        """A `privacy` event, if any claim has changed since the last."""
        if not (claims := self.listed()) or claims == self._reported:
            return None
        self._reported = claims
        return Event("privacy", step, describe_claims(claims), data={"workers": claims})
