"""The bets of the sequential tests: from -1 to 1, how much worse a suspect's gradient is than another's.

What makes them fair is that swapping two honest workers' gradients reverses the outcome, or that two honest
directions agree on average. So a bet may read those two gradients, and anything from earlier steps, but
nothing of a third worker's in this step, whose sender may have seen both.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices
from gradward._core.detection.adam import LEAD, WatchList
from gradward._core.detection.assessment import Assessment
from gradward._core.detection.directions import DirectionHistory
from gradward._core.detection.geometry import RESOLUTION
from gradward._core.detection.records import Test
from gradward._core.detection.sizes import DISTANCE, LENGTH, TENSORS, SizeHistory
from gradward._core.detection.summaries import CELLS, LARGEST_LOG, TOKENS, Summaries

# Workers with fixed shards differ a little for good, so a bet is won only by a difference above a floor.
_SIZE_FLOOR, _SIZE_WIDTH = 0.48, 0.25  # The first as a share of the limit at which a gradient is left out.
_SHORT = 0.3  # From this level of `free_riding` on, the bet is that a gradient is too short.
_WIDEST_LIMIT = math.log(100)
# For drift that is a cosine. Between the two it is this many times what some two honest workers have.
_LEAST_DRIFT, _MOST_DRIFT, _TIMES_HONEST, _DRIFT_WIDTH = 0.05, 0.38, 1.5, 0.12
_BURST_FLOOR = 0.5
# The model stops fitting the shard of a worker that is left out, which then differs ever more. So after this
# many suspect steps the most rises by this much in each, and the floor for bursts with it.
_FRESH_STEPS, _RISE = 80, 0.02
# A long gradient that goes the other's way may come from a large batch, so that bet is smaller.
_ALONG, _ALONG_BET = 0.25, 0.7
_PUSH_FLOOR, _PUSH_WIDTH = 0.15, 0.25


@dataclass(frozen=True)
class Aim:
    """What a suspect's bets are about. It is fixed before the step that decides them."""

    column: int  # Which size,
    sign: int  # -1 if the suspect's is too small,
    size_floor: float
    relative: bool  # and whether it is held against what is usual for each worker.
    centre: Floats  # The direction of the gradients' centre,
    centre_length: float  # and the logarithm of its length.
    lean: Floats  # The direction in which its gradients have been drifting.
    drift_floor: float


def take_aim(found: Assessment, i: int, before: Aim | None, suspect: bool, steps: float) -> Aim:
    """From this step's findings on the worker at `i`, for the next step. It has been suspect for `steps`."""
    sizes, drift_floor = found.sizes, _MOST_DRIFT
    lean = centre = np.zeros(CELLS)
    centre_length = -LARGEST_LOG
    if before is None or suspect:
        column = LENGTH if sizes.loud[i] else sizes.worst_column(i)
        sign = -1 if column == LENGTH and sizes.short[i] >= _SHORT else 1
        relative = not (found.alike[i] or sizes.loud[i])
    else:  # Between bursts.
        column, sign, relative = min(before.column, len(sizes.limits) - 1), before.sign, before.relative
    if found.directions is not None and i in found.placed:
        lean = found.directions.witness(found.place_of(i))
        length = max(float(np.linalg.norm(found.directions.step.centre)), 1e-12)
        centre, centre_length = (
            found.directions.step.centre / length,
            sizes.typical[LENGTH] + math.log(length),
        )
        honest = _TIMES_HONEST * math.sqrt(found.directions.honest_gap)
        most = _MOST_DRIFT / 2 if found.pooled else _MOST_DRIFT + _RISE * max(steps - _FRESH_STEPS, 0)
        drift_floor = float(np.clip(honest, _LEAST_DRIFT, most))
    size_floor = _SIZE_FLOOR * min(float(sizes.reach[i, column]), _WIDEST_LIMIT)
    return Aim(column, sign, size_floor, relative, centre, float(centre_length), lean, drift_floor)


class Past(NamedTuple):
    """What bets may read of earlier steps: the records of all workers, whoever takes part in this step."""

    sizes: SizeHistory
    directions: DirectionHistory
    watch_list: WatchList


def outcomes(i: int, aim: Aim, live: Flags, now: Summaries, workers: Indices, past: Past) -> Floats:
    """A line for each `Test` that is `live`, with the outcome of the worker at `i` against each of `workers`.

    `now` are their summaries. No gradient among them is zero.
    """
    sizes, own_average, watched = past.sizes, past.directions.own[workers[i]], past.watch_list
    found, units = np.zeros((len(Test), len(now.lengths))), now.directions
    cosines = units @ units[i]
    if live[Test.SIZE] and aim.column < sizes.last.shape[1]:
        found[Test.SIZE] = _size(i, aim, now, sizes.usual[workers, aim.column]) * np.where(
            cosines > _ALONG, _ALONG_BET, 1
        )
    if live[Test.DRIFT]:
        longer = np.maximum(now.lengths, now.lengths[i])
        mine, theirs, along = np.exp(now.lengths[i] - longer), np.exp(now.lengths - longer), units @ aim.lean
        gaps = np.sqrt(np.maximum(mine**2 + theirs**2 - 2 * mine * theirs * cosines, 1e-6))
        leans = (mine * along[i] - theirs * along) / gaps
        leans_count = (cosines <= _ALONG) | (
            np.abs(now.lengths - now.lengths[i]) < 1
        )  # Else it is one of size.
        found[Test.DRIFT] = leans_count * (leans - aim.drift_floor) / _DRIFT_WIDTH
        found[Test.DRIFT_BURSTS] = leans_count * _beyond(
            leans, _BURST_FLOOR + max(aim.drift_floor - _MOST_DRIFT, 0), _DRIFT_WIDTH
        )
    found[Test.ANGLE] = -cosines
    if live[Test.CHANGE_ANGLE]:
        # Both are taken across the suspect's own average, so that two alike workers still agree on average.
        along = units @ own_average / max(float(np.linalg.norm(own_average)), 1e-12)
        across = np.sqrt(np.maximum(1 - along**2, RESOLUTION**2))
        found[Test.CHANGE_ANGLE] = (along[i] * along - cosines) / (across[i] * across)
    if live[Test.ADAM] and (driven := watched.driven(LEAD)[workers[i]]).any():
        pushes = watched.pushes_of(now.watched)[:, driven].mean(1)
        found[Test.ADAM] = (pushes[i] - pushes - _PUSH_FLOOR) / _PUSH_WIDTH
    return np.clip(found, -1, 1)


def _size(i: int, aim: Aim, now: Summaries, usual: Floats) -> Floats:
    own = now.lengths if aim.column < TENSORS else now.tensors[:, aim.column - TENSORS]
    with np.errstate(all="ignore"):
        if aim.column == DISTANCE:  # From where the last step's centre lay.
            longer = np.maximum(own, aim.centre_length)
            theirs, centre = np.exp(own - longer), np.exp(aim.centre_length - longer)
            squares = theirs**2 + centre**2 - 2 * theirs * centre * (now.directions @ aim.centre)
            own = longer + np.log(np.maximum(squares, 1e-6)) / 2
        more = aim.sign * (own[i] - own)
        tokens = np.abs(np.log(now.batches[:, TOKENS] / now.batches[i, TOKENS]))
    if aim.relative:
        usual = np.maximum(usual, 0)
        more -= np.maximum(usual[i] - usual, 0)  # Never in the bet's favour, or it would not be fair.
    more, floor = np.nan_to_num(more, posinf=0, neginf=0), aim.size_floor + np.nan_to_num(tokens, posinf=0)
    return _beyond(more, floor, _SIZE_WIDTH)


def _beyond(differences: Floats, floor: Floats | float, width: float) -> Floats:
    """A bet that is void within the floor, so that ordinary steps between bursts cost nothing."""
    won: Floats = np.sign(differences) * np.clip((np.abs(differences) - floor) / width, 0, 1)
    return won
