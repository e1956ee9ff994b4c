"""What the detector keeps between steps. Its size depends on the number of workers, not on the model."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch

from gradward._core.arrays import Flags, Floats, Indices, to_device
from gradward._core.detection.geometry import NO_LENGTH, StepGeometry

FAST, SLOW = 0.9, 0.98
DECAYS = np.array([FAST, SLOW])
# A deviation enters the averages at no more than this many typical lengths, so one step cannot fill them.
LONGEST = 1.5
# Nor does a squared ratio enter beyond e to this power, up or down.
_LARGEST_LOG = 7.0
_PEAK_DECAY = 1e-4
# A first gradient sets the worker's usual distance, unless it is both this far and this long.
_PLAUSIBLE = 400.0

STRIKES = 15  # Severe steps, net of the good ones between them, that name a worker.
# A gradient that points the others' way may only come from a large batch, so it counts for less.
_ALONG = 0.65
_BURSTS, _BURST_DECAY = 4.5, 0.999
REFILL_STEPS = 200
_SUSPICION_STEPS = 20  # Steps without suspicion that end a period of it.

_KEPT_AT_ZERO_GRADIENT = (
    "log_distance_ratio",
    "log_length_ratio",
    "usual_log_distance",
    "distance_variability",
    "autocorrelation",
    "autocorrelation_power",
)
# The key of each field in a saved state, where that is not the field's name.
_STORED_KEYS = {
    "steps_seen": "seen",
    "log_distance_ratio": "farness",
    "log_length_ratio": "size",
    "usual_log_distance": "habit",
    "distance_variability": "swing",
    "autocorrelation": "echo",
    "autocorrelation_power": "echo_power",
    "bursts": "flares",
    "left_out": "out",
}


@dataclass
class History:
    """Running averages of each worker's behaviour, the same on all ranks.

    Each average starts from zero. Logarithms are of squared ratios to the median worker.
    """

    steps_seen: Floats
    log_distance_ratio: Floats  # Fast average.
    log_length_ratio: Floats  # Fast average.
    usual_log_distance: Floats  # Slow average of the log distance ratio, over steps without a sudden change.
    distance_variability: Floats  # Slow average of the squared log own distance ratio: the tails' weight.
    cosines: Floats  # Slow average, for each pair.
    agreement: Floats  # Slow average of the cosine to the majority,
    agreement_noise: Floats  # and the variance that this average would have by chance.
    noise: Floats  # The squared length that each averaged deviation would have by chance: fast, slow.
    autocorrelation: Floats  # Fast average of the absolute cosine between one deviation and the next.
    autocorrelation_power: Floats  # Slow average of its square: one over the dimension of the noise.
    copy_streak: Floats
    length: Floats  # The logarithm of the last length that was not zero, counted from NO_LENGTH.
    peak: Floats  # The logarithm of the greatest typical length, which decays very slowly.

    @classmethod
    def blank(cls, n: int) -> Self:
        shapes = {"cosines": (n, n), "noise": (n, 2)}
        return cls(*(np.zeros(shapes.get(item.name, n)) for item in fields(cls)))

    def of(self, workers: Indices) -> "History":
        return History(**{name: value[_cells(name, workers)] for name, value in vars(self).items()})

    def store(self, workers: Indices, part: "History") -> None:
        for name, value in vars(self).items():
            value[_cells(name, workers)] = getattr(part, name)

    def forget(self, worker: int) -> None:
        for value in vars(self).values():
            value[worker] = 0
        self.cosines[:, worker] = 0

    def filled(self, decay: float) -> Floats:
        """How much of an average's weight is on real steps. Dividing by it removes the zero start."""
        return np.maximum(1 - decay**self.steps_seen, 1 - decay)

    def after(
        self,
        geometry: StepGeometry,
        agreement: Floats,
        autocorrelation: Floats,
        deviation_lengths: Floats,
        calm: Flags,
        most_bad: int,
    ) -> "History":
        """The history with one more step. `deviation_lengths` are as `DeviationSketches.extend` gave them."""
        log_distance = np.log(geometry.distance_ratio)
        log_length = np.log(np.maximum(geometry.length_ratio, 1e-9))
        own_log_distance = _limited(np.log(geometry.own_distance_ratio))
        usual = self.usual_log_distance + calm * (1 - SLOW) * (log_distance - self.usual_log_distance)
        plausible = np.minimum(geometry.distance_ratio, geometry.length_ratio) < _PLAUSIBLE
        typical = geometry.sure_log_length(most_bad)
        after = History(
            steps_seen=self.steps_seen + 1,
            log_distance_ratio=_blend(FAST, self.log_distance_ratio, _limited(log_distance)),
            log_length_ratio=_blend(FAST, self.log_length_ratio, _limited(log_length)),
            usual_log_distance=np.where((self.length == 0) & plausible, log_distance, usual),
            distance_variability=_blend(SLOW, self.distance_variability, own_log_distance**2),
            cosines=_blend(SLOW, self.cosines, geometry.cosines),
            agreement=_blend(SLOW, self.agreement, agreement),
            agreement_noise=SLOW**2 * self.agreement_noise + ((1 - SLOW) * agreement) ** 2,
            noise=DECAYS**2 * self.noise + ((1 - DECAYS) * deviation_lengths[:, None]) ** 2,
            autocorrelation=_blend(FAST, self.autocorrelation, np.abs(autocorrelation)),
            autocorrelation_power=_blend(SLOW, self.autocorrelation_power, autocorrelation**2),
            length=np.where(np.isfinite(geometry.log_lengths), geometry.log_lengths - NO_LENGTH, self.length),
            peak=np.where(self.steps_seen > 0, np.maximum(self.peak - _PEAK_DECAY, typical), typical),
            copy_streak=(self.copy_streak + 1) * geometry.copied,
        )
        for name in _KEPT_AT_ZERO_GRADIENT:
            getattr(after, name)[geometry.zero] = getattr(self, name)[geometry.zero]
        return after


@dataclass
class DeviationSketches:
    """Sketches of how each worker's gradients deviate from the aggregate, over this shard's columns.

    Only their products leave the shard.
    """

    averages: torch.Tensor  # (2, n, cells): fast and slow.
    last: torch.Tensor  # (n, cells): the direction of the last deviation.
    autocorrelation: torch.Tensor  # (n,): this shard's part of its product with the one before.

    @classmethod
    def blank(cls, n: int, cells: int) -> Self:
        shapes = (2, n, cells), (n, cells), (n,)
        return cls(*(torch.zeros(shape, dtype=torch.float64, device="cpu") for shape in shapes))

    def move_to(self, device: torch.device) -> None:
        if self.autocorrelation.device != device:
            moved = (to_device(value.cpu().numpy(), device) for value in vars(self).values())
            self.averages, self.last, self.autocorrelation = moved

    def products(self) -> torch.Tensor:
        """This shard's part of the Gram matrices of the averages, then of the autocorrelations."""
        return torch.cat([(self.averages @ self.averages.mT).flatten(), self.autocorrelation])

    def forget(self, worker: int) -> None:
        self.averages[:, worker] = self.last[worker] = self.autocorrelation[worker] = 0

    def extend(
        self,
        workers: Indices,
        sketches: torch.Tensor,
        geometry: StepGeometry,
        shares: Floats,
        outlying: Flags,
    ) -> Floats:
        """Add this step's deviations from the mix `shares`. Returns the lengths with which they entered."""
        lengths = np.sqrt(np.maximum(geometry.from_mix(shares), geometry.resolution * 1e-4))
        deviation_lengths = np.minimum(
            lengths / max(geometry.typical(lengths), geometry.resolution**0.5), LONGEST
        )
        # An outlier is dealt with in its own step, and must not count again in later ones.
        deviation_lengths[outlying | geometry.zero] = 0
        numbers = to_device(np.stack([shares, 1 / lengths, deviation_lengths]), sketches.device)
        index = (
            slice(None) if len(workers) == len(self.autocorrelation) else to_device(workers, sketches.device)
        )
        # A gradient at the very end of float64 can overflow its sketch. The clamp bounds what it then adds.
        sketches = sketches.mul_(2.0**-geometry.unit).nan_to_num_(0.0, 0.0, 0.0)
        directions = (
            sketches.sub_(numbers[0] @ sketches).mul_(numbers[1, :, None]).nan_to_num_().clamp_(-1, 1)
        )
        self.autocorrelation[index] = (directions * self.last[index]).sum(1)
        self.last[index] = directions
        directions.mul_(numbers[2, :, None])
        for timescale, decay in enumerate((FAST, SLOW)):
            self.averages[timescale, index] = self.averages[timescale, index].lerp_(directions, 1 - decay)
        return deviation_lengths


def stored_fields(record: object) -> dict[str, Any]:
    """A record's arrays, not copied, under the keys that they have in a saved state."""
    keys = _STORED_KEYS if isinstance(record, History | DeviationSketches | StrikeCounts) else {}
    return {keys.get(name, name): value for name, value in vars(record).items()}


def gram_to_distances(gram: Floats) -> Floats:
    """The squared distances between vectors with these products."""
    own = np.diagonal(gram)
    return own + own[:, None] - 2 * gram


def _limited(logs: Floats) -> Floats:
    return np.clip(logs, -_LARGEST_LOG, _LARGEST_LOG)


def _blend(decay: float, average: Floats, value: Floats) -> Floats:
    return decay * average + (1 - decay) * value


def _cells(name: str, workers: Indices) -> Any:
    return (workers[:, None], workers) if name == "cosines" else workers


@dataclass
class StrikeCounts:
    """How much sustained evidence there is against each worker, and since when."""

    strikes: Floats
    bursts: Floats  # Separate bursts of very long gradients, slowly forgotten.
    left_out: Floats  # 1 if left out of the latest step.
    since: Floats  # The first step of the present period of suspicion,
    until: Floats  # and the step at which that period ends.
    unequal: Floats  # One number: 1 while the data count as unequal.
    refilling: Floats  # One number: the steps until sketches that started afresh can be believed.

    @classmethod
    def blank(cls, n: int) -> Self:
        return cls(np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(1), np.zeros(1))

    def count_strikes(self, workers: Indices, severe: Flags, along: Flags, share: float) -> Flags:
        """Returns who has reached the limit. `share` is this backward pass's part of an optimizer step."""
        # Strikes must drain faster than they build up when hard batches move from worker to worker.
        change = np.where(severe, np.where(along, _ALONG, 1), -max(0.5, 3 / len(workers)))
        self.strikes[workers] = np.maximum(self.strikes[workers] + share * change, 0)
        return severe & (self.strikes[workers] >= STRIKES)

    def count_bursts(self, workers: Indices, bursting: Flags) -> Flags:
        """Returns who has reached the limit. Bursts that most workers have are normal for the job."""
        begins = bursting & (self.left_out[workers] == 0)
        bursts = self.bursts[workers] = self.bursts[workers] * _BURST_DECAY + begins
        enough: Flags = begins & (bursts >= _BURSTS) & (2 * np.count_nonzero(bursts > 0.25) < len(workers))
        return enough

    def record_left_out(self, workers: Indices, out: Flags, step: int) -> None:
        """Starts or extends the period of suspicion of each worker that is left out of this step."""
        suspects = workers[out]
        self.since[suspects[self.until[suspects] <= step]] = step
        # A period lasts for as long as the evidence from it can still count.
        pause = np.where(
            self.bursts[suspects] > 0.25,
            1 / (1 - _BURST_DECAY),
            _SUSPICION_STEPS + 2 * self.strikes[suspects],
        )
        self.until[suspects], self.left_out[workers] = step + pause, out

    def recent_suspects(self, step: int) -> Flags:
        """Who was left out when last assessed, if that was lately or it has several strikes."""
        flags: Flags = (self.left_out > 0) & ((step < self.until) | (self.strikes > 2))
        return flags

    def suspect_since(self, worker: int, step: int) -> int:
        return int(self.since[worker]) if step < self.until[worker] else step

    def forget(self, worker: int) -> None:
        for record in self.strikes, self.bursts, self.left_out, self.since, self.until:
            record[worker] = 0
