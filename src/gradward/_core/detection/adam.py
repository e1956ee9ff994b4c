"""Finds workers that alone drive some weights under Adam.

Adam divides each weight's step by that weight's own typical gradient. So whoever alone touches a weight moves
it at full speed, with values far too small to show in any length. The ranks that hold the optimizer's state
nominate weights that move fast, and every worker's gradient at those weights is then part of its summary.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.optim import Optimizer

from gradward._base.torch_compat import local_tensor
from gradward._core.arrays import Flags, Floats, Indices, to_device
from gradward._core.detection.records import FAST, Record, Signal, Test, blend, filled, medians
from gradward._core.detection.sizes import TENSORS, Sizes

WATCHED, NOMINATED = 256, 32  # Weights in all, and new ones at each step.
# A nomination is the column plus one, and the root of Adam's second moment with the sign of the first. All
# zeros are no nomination.
_COLUMN, _PACE = range(NOMINATION_FIELDS := 2)
_TENSORS, _SAMPLE = 4, 1 << 14  # How many tensors a rank looks at in a step, and how many weights of each.
_NEIGHBOURS = 32
_FAST = 0.4  # Of full speed. Noise alone gives about 0.2.

_STEPS = 6  # A weight is watched for at least this long.
_TIMES_TYPICAL = 4.0  # A full push is this many times the typical worker's gradient, plus the pace.
# A worker drives a weight if its pushes average this, and the mean of all workers' keeps the weight moving.
_DRIVES, _MOVING = 0.75, 0.25
LEAD, _KEPT = 0.6, 0.4  # With less, its neighbours are looked at, or it at least stays on the list.
WEIGHTS = 3  # It takes this many.
_ALONE = 0.01  # Of a worker's own values, below which the others count as having none.
# A difference is confined to one tensor if that is this long, and this many times as unusual as any other.
_CONFINED, _TIMES_NEXT = math.log(2), 3
_FAINT = 0.02  # Honest gradients, however rare, are not this much smaller than the rest of their tensor.


@dataclass(frozen=True)
class Moments:
    """Adam's state for the part of one tensor that this rank holds."""

    first_column: int
    state: Mapping[str, Any]
    group: Mapping[str, Any]
    part: slice | None = None  # If the state is that of a flat parameter, which has other tensors too.

    @classmethod
    def within(
        cls, first_column: int, optimizer: Optimizer, master: torch.Tensor, part: slice
    ) -> Self | None:
        """None unless the optimizer has Adam's state for that `part` of `master`, in plain floats."""
        state, groups = optimizer.state.get(master, {}), optimizer.param_groups
        group = next((each for each in groups if "betas" in each), None)
        pair = state.get("exp_avg"), state.get("exp_avg_sq")
        if group is None or not all(type(each) is torch.Tensor and each.is_floating_point() for each in pair):
            return None
        return cls(first_column, state, group, part) if "step" in state or "step" in group else None

    def values(self, key: str) -> torch.Tensor:
        values = local_tensor(self.state[key])
        return values if self.part is None else values.flatten()[self.part]

    def holds(self, column: int) -> bool:
        return 0 <= column - self.first_column < self.values("exp_avg").numel()


def adam_moments(optimizers: Sequence[Optimizer], columns: Mapping[int, int]) -> Iterator[Moments]:
    """Of the parameters in `columns`, which is as `first_columns` gives it. Other optimizers have none."""
    for optimizer in optimizers:
        inner: Any = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer's has this rank's part.
        for group in inner.param_groups:
            for parameter in group["params"] if "betas" in group else ():
                state = inner.state.get(parameter, {})
                pair = state.get("exp_avg"), state.get("exp_avg_sq")
                whole = all(
                    type(each) is type(parameter.data) and each.shape == parameter.shape for each in pair
                )
                if whole and "step" in state and id(parameter) in columns:
                    yield Moments(columns[id(parameter)], state, group)


def first_columns(parameters: Iterable[torch.Tensor]) -> dict[int, int]:
    """By the id of each of a gradient's tensors, the column at which it starts."""
    columns, first = {}, 0
    for parameter in parameters:
        columns[id(parameter)], first = first, first + parameter.numel()
    return columns


def chances_of(moments: Sequence[Moments], tensors: Mapping[str, int], recent: Floats) -> Floats:
    """How often to look at each: more at a large tensor, and at one in which some worker stands out.

    `recent` are the fast averages of all workers' ratios of sizes.
    """
    odd = recent[:, TENSORS:].max(0, initial=0).reshape(2, -1).max(0).clip(max=1)
    chances = np.fromiter(tensors.values(), float).clip(1) ** 0.4 * np.exp(3 * odd)
    chosen: Floats = chances[
        tensor_of(np.array([each.first_column for each in moments], int), tensors).clip(max=len(odd) - 1)
    ]
    return chosen


@torch.no_grad()
def nominate(
    moments: Sequence[Moments],
    chances: Floats,
    leads: Indices,
    key: bytes,
    step: int,
    shard: int,
    shards: int,
    device: torch.device,
) -> torch.Tensor:
    """This shard's part of a step's nominations. It waits for no device.

    `chances` are as `chances_of` gives them. `leads` are columns that some worker seems to drive. Their
    neighbours, such as the rest of an embedding's row, get some of the places.
    """
    table = torch.zeros((NOMINATED, NOMINATION_FIELDS), dtype=torch.float64, device=device)
    slots = np.flatnonzero((np.arange(NOMINATED) + step * NOMINATED) % shards == shard)
    if not moments or not len(slots):
        return table
    random = np.random.default_rng([int.from_bytes(key), step])
    count = min(_TENSORS, len(slots) // 4 or 1, len(moments))
    chosen = random.choice(len(moments), count, replace=False, p=chances / chances.sum())
    looks: list[tuple[Moments, int | None]] = [(moments[at], None) for at in chosen]
    if len(leads) and random.random() < len(looks) / 2:
        lead = int(random.choice(leads))
        looks[0] = next(((each, lead) for each in moments if each.holds(lead)), looks[0])
    for (each, near), mine in zip(looks, np.array_split(slots, len(looks)), strict=True):
        if (found := _fastest(each, near, len(mine), random)) is not None:
            table[to_device(mine[: len(found)], device)] = found.to(device, non_blocking=device.type != "cpu")
    return table


def _fastest(
    moments: Moments, near: int | None, count: int, random: np.random.Generator
) -> torch.Tensor | None:
    first, second = map(moments.values, ("exp_avg", "exp_avg_sq"))
    if not first.numel() or not first.is_contiguous() or not second.is_contiguous():
        return None
    stride = -(-first.numel() // _SAMPLE) | 1  # Odd, so that it does not stay in one column of a matrix.
    offset = int(random.integers(min(stride, first.numel())))
    typical = second.view(-1)[offset::stride].float().mean()
    if near is not None:
        offset, stride = max(near - moments.first_column - _NEIGHBOURS // 2, 0), 1
    sample = slice(offset, None if near is None else offset + _NEIGHBOURS, stride)
    first, second = (each.view(-1)[sample].float() for each in (first, second))
    (decay, second_decay), steps = (
        moments.group["betas"][:2],
        moments.state.get("step", moments.group.get("step")),
    )
    paces = (second / (1 - second_decay**steps)).sqrt_().add_(moments.group.get("eps", 0) or 1e-30)
    speeds = first.abs() / (1 - decay**steps) / paces
    faintness = (second / typical).sqrt_()
    # Among the fast, chance decides, so that all get their turn. Those that Adam amplifies most come first.
    luck = to_device(random.random(len(first), dtype=np.float32), first.device)
    chosen = (
        (speeds.clamp(max=0.8) + 0.3 * (faintness < _FAINT) + 0.3 * luck).topk(min(count, len(first))).indices
    )
    columns = chosen * stride + (moments.first_column + offset + 1)
    table = torch.stack([columns.double(), paces[chosen].copysign(first[chosen])], 1)
    return table.where((speeds[chosen] >= _FAST)[:, None], 0)


@dataclass
class WatchList(Record):
    """The weights that are being watched, and how each worker has been pushing them."""

    SHARED = ("weights", "ages", "moving")

    weights: Floats  # A nomination for each.
    ages: Floats
    moving: Floats  # Fast average of the speed that the mean of all gradients gives it.
    columns: (
        Floats  # For each worker, the weights that its lines below are about. They differ after an absence.
    )
    steps: Floats
    sizes: Floats  # Fast averages of its gradient's size,
    pushes: Floats  # and of its push, from -1 to 1.

    @classmethod
    def blank(cls, n: int, width: int) -> Self:
        return cls(np.zeros((width, NOMINATION_FIELDS)), *np.zeros((2, width)), *np.zeros((4, n, width)))

    @property
    def watched_columns(self) -> Indices:
        """Free places have -1."""
        return self.weights[:, _COLUMN].astype(np.int64) - 1

    def pushes_of(self, values: Floats) -> Floats:
        """How hard each of these gradients pushes each weight. The measure comes from earlier steps alone."""
        paces = self.weights[:, _PACE]
        full = _TIMES_TYPICAL * medians(self.average_sizes()) + np.abs(paces)
        with np.errstate(over="ignore"):
            pushes: Floats = np.clip(values * np.sign(paces) / np.maximum(full, 1e-300), -1, 1)
        return pushes

    def driven(self, level: float = _DRIVES) -> Flags:
        """For each worker and weight, whether the one drives the other."""
        if not self.ages.any():
            return np.zeros(self.steps.shape, dtype=bool)
        known = (self.steps >= _STEPS) & (self.columns == self.weights[:, _COLUMN])
        moves = self.moving / filled(self.ages, FAST) >= _MOVING
        flags: Flags = known & moves & (self.pushes >= level * filled(self.steps, FAST))
        return flags

    @property
    def leads(self) -> Indices:
        """The columns that some worker seems to drive."""
        return self.watched_columns[self.driven(LEAD).any(0)]

    def average_sizes(self) -> Floats:
        sizes: Floats = self.sizes / filled(self.steps, FAST)
        return sizes

    def learn(self, values: Floats, nominations: Floats, width: int) -> None:
        stale = self.columns != self.weights[:, _COLUMN]
        self.columns[:], self.steps[stale], self.sizes[stale], self.pushes[stale] = (
            self.weights[:, _COLUMN],
            0,
            0,
            0,
        )
        values, paces = np.clip(values, -1e100, 1e100), self.weights[:, _PACE]
        blend(self.sizes, np.abs(values), FAST)
        self.steps += 1
        blend(self.pushes, self.pushes_of(values), FAST)
        blend(self.moving, np.clip(values.mean(0) / np.where(paces, paces, np.inf), -1, 1), FAST)
        self.ages += 1

        # Weights that nobody drives make room, and so do all but a few of those that one worker drives.
        pushes = self.pushes / filled(self.steps, FAST) * self.driven(_KEPT)
        strongest = np.where(self.ages < _STEPS + 2, np.inf, pushes.max(0))
        strongest[self.weights[:, _COLUMN] == 0] = -1
        columns = nominations[:, _COLUMN]
        sound = np.isfinite(nominations).all(1) & (columns >= 1) & (columns <= width) & (columns % 1 == 0)
        new = np.flatnonzero(sound & (columns[:, None] != self.weights[:, _COLUMN]).all(1))
        new = new[np.unique(columns[new], return_index=True)[1]]
        places = np.argsort(strongest.astype(np.float32), kind="stable")[: len(new)]
        new, places = new[(free := np.isfinite(strongest[places]))], places[free]
        self.weights[places], self.ages[places], self.moving[places] = nominations[new], 0, 0


def harmful(
    watch_list: WatchList, sizes: Sizes, recent: Floats, *, alike: Flags, differs: Flags, unequal: bool
) -> Flags:
    """For each worker and watched weight, whether driving it is evidence. Unlike data drive weights too.

    So it is only if the worker should be `alike`, or if data would not look like that: its values are faint
    where the others have none, or it differs in that one tensor and in no other way. `recent` are the fast
    averages of its sizes' ratios.
    """
    own, count = watch_list.average_sizes(), len(sizes.tensors)
    others, tensor = medians(own), tensor_of(watch_list.watched_columns, sizes.tensors)
    values = np.fromiter(sizes.tensors.values(), float).clip(1)
    with np.errstate(over="ignore"):
        faint = own < _FAINT * (np.exp(sizes.typical[TENSORS : TENSORS + count]) / np.sqrt(values))[tensor]
    # A softmax gives faint gradients to the rows of unlikely tokens, and which those are depends on the data.
    alone = (others == 0) | ((others < _ALONE * own) & ~(differs | unequal)[:, None])
    ratios = recent[:, TENSORS : TENSORS + count]
    second, first = np.sort(np.column_stack([np.abs(ratios), np.zeros(len(ratios))]))[:, -2:].T
    confined = (first > _CONFINED) & (first > _TIMES_NEXT * second) & (not unequal)
    there = (tensor == ratios.argmax(1)[:, None]) & (others > _ALONE * own)
    flags: Flags = alike[:, None] | (faint & alone) | (confined[:, None] & there)
    return flags


def driving(driven: Flags, tensors: Mapping[str, int], columns: Indices) -> Signal:
    """`driven` is as `WatchList.driven` gives it, for the weights at `columns`."""

    def explain(i: int) -> str:
        name = list(tensors)[int(np.bincount(tensor_of(columns[driven[i]], tensors)).argmax())]
        return (
            f"it alone keeps pushing {np.count_nonzero(driven[i])} of the weights that Adam moves fastest, "
            f"most of them in {name!r}"
        )

    return Signal("driving", driven.sum(1) / WEIGHTS, Test.ADAM, explain)


def tensor_of(columns: Indices, tensors: Mapping[str, int]) -> Indices:
    return np.searchsorted(np.cumsum(list(tensors.values())), columns, side="right")
