"""Turns the signals into each step's weights, and the evidence of many steps into accusations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices, lower_median
from gradward._core.detection.adam import WEIGHTS, WatchList, driving, harmful, tensor_of
from gradward._core.detection.assessment import Assessment
from gradward._core.detection.bets import Past, outcomes, take_aim
from gradward._core.detection.directions import DirectionHistory, compare_directions
from gradward._core.detection.geometry import measure_geometry
from gradward._core.detection.records import ANGLES, FAST, HYSTERESIS, NEARLY, SLOW, Signal, Test, filled
from gradward._core.detection.sizes import (
    DISTANCE,
    LENGTH,
    SizeHistory,
    compare_sizes,
    token_allowance,
)
from gradward._core.detection.standing import CALM, DIFFERS_LEVEL, Standing
from gradward._core.detection.summaries import SAMPLES, SOURCE, Source, Summaries
from gradward._core.detection.trials import Trials

# On unequal data, by `iid`: up to which squared distances over the typical a worker has its full weight, in
# one step and for long, and the most by which a lasting distance divides it.
_DISCOUNTS = {False: (4.0, 3.0, 4.0), True: (2.0, 1.3, 8.0)}
_LEAST_LASTING = 0.7  # A lasting difference below this share of one step's is too small to matter.
_STEEPNESS = 3
# A trial cannot name a worker wrongly, so one starts at these levels, well before the worker is left out.
_TRIAL_LEVELS = {Test.SIZE: 0.7, Test.DRIFT: 0.4, Test.ADAM: 0.3} | dict.fromkeys(ANGLES, NEARLY)
_SHOWN = 3
_REFUTED = "the sketch that it reports does not fit its gradient's checked distances from the others"


@dataclass(frozen=True)
class Accusation:
    """The evidence that is enough to name one worker, and the step since which it has been suspect."""

    worker: int
    since: int
    kind: str
    reason: str
    tensors: tuple[str, ...]  # Those that the evidence is about, if it is about any.
    partners: Indices  # Those that send the same, or drift the same way.


@dataclass(frozen=True)
class Findings:
    """What one step's evidence has come to."""

    accusations: list[Accusation]
    different: Indices  # The workers that stay in, although they have come to differ steadily.


class Detector:
    """Decides in each step which workers to leave out, and over many steps which to name.

    A step is `bet`, `assess` and `learn`, of which `assess` changes no evidence. The last two need three
    workers or more. All do the same on every rank.
    """

    def __init__(self, n: int, iid: bool | None) -> None:
        self.n, self.iid = n, iid
        self.population = n  # All of the job's workers, where only some take part in each step.
        self.standing, self.directions = Standing.blank(n), DirectionHistory.blank(n)
        self.sizes, self.watch_list, self.trials = SizeHistory.blank(n, 0), WatchList.blank(n, 0), Trials(n)

    def fit(self, tensors: int, watched: int) -> None:
        """Make room for summaries of that many tensors and watched weights."""
        if self.sizes.tensors != tensors:
            self.sizes = replace(SizeHistory.blank(self.n, tensors), peak=self.sizes.peak)
        if len(self.watch_list.weights) != watched:
            self.watch_list = WatchList.blank(self.n, watched)

    def bet(self, summaries: Summaries, present: Flags, share: float) -> None:
        """Settle the open trials' bets. `share` is this backward pass's part of an optimizer step.

        Call it on every step, even one that is then refused: a minority must not choose which bets count.
        """
        if not self.trials.open:
            return
        workers = np.flatnonzero(present & np.isfinite(summaries.lengths))
        now, past = summaries.of(workers), Past(self.sizes, self.directions, self.watch_list)
        for i in np.flatnonzero(np.isin(workers, list(self.trials.open))).tolist():
            trial = self.trials.open[workers[i]]
            found = outcomes(i, trial.aim, trial.live, now, workers, past)
            self.trials.bet(int(workers[i]), workers, found, share)

    def assess(self, summaries: Summaries, workers: Indices, tensors: Mapping[str, int]) -> Assessment:
        """`summaries` are of all workers, and `workers` those to be compared."""
        found = self._compare(summaries.of(workers), workers, tensors)
        signals, unequal = found.sizes.signals(found.own_data), found.unequal or self.iid is False
        if found.directions is not None:
            signals += [
                _spread(each, found) for each in found.directions.signals(found.alike[found.placed], unequal)
            ]
        signals = [self._confirmed(each, workers) if each.test in ANGLES else each for each in signals]
        difference = np.max([each.level for each in signals if each.differs], 0)
        signals = [each.at(each.level * found.alike) if each.differs else each for each in signals]
        if (driven := (watch_list := self.watch_list.of(workers)).driven()).any():
            differs = (difference >= CALM) | (self.standing.reported[workers] > 0)
            known = watch_list, found.sizes, self.sizes.recent[workers]
            harm = driven & harmful(*known, alike=found.alike, differs=differs, unequal=unequal)
            difference = np.maximum(difference, DIFFERS_LEVEL * (driven.sum(1) >= WEIGHTS))
            signals.insert(0, driving(harm, tensors, watch_list.watched_columns))
        if found.summaries.refuted.any():
            level = np.where(found.summaries.refuted, 2.0, 0)
            signals.insert(0, Signal("distance", level, Test.SIZE, lambda _: _REFUTED))
        found = replace(found, signals=tuple(signals), difference=difference)

        levels = found.levels / np.where(self.standing.left_out[workers], HYSTERESIS, 1)
        # Whatever the signals say, a majority stays in.
        out = (levels >= 1) & (levels > np.sort(levels)[len(levels) // 2])
        weights = found.sizes.clipped_weights(self.standing.of(workers).has_own_parts())
        if self.iid is False or (self.iid and found.unequal):
            weights = np.minimum(weights, _discounted_weights(found, *_DISCOUNTS[self.iid]))
        return replace(found, weights=weights * found.votes * ~out)

    def learn(self, found: Assessment, nominations: Floats, named: Flags, step: int, width: int) -> Findings:
        """`named` workers are accused no more. `nominations` are for the watch list, of `width` columns."""
        workers, standing = found.workers, self.standing.of(found.workers)
        by_faults = standing.count_faults(found, step) & ~named[workers]
        standing.record_left_out(found.weights == 0, step)
        by_tests = self._hold_trials(found, standing, named, step)
        accused = sorted({*by_tests, *np.flatnonzero(by_faults).tolist()})
        accusations = [self._accusation(found, standing, i, by_tests.get(i)) for i in accused]
        standing.learn_habits(found)
        different = standing.newly_different(found) & (self.iid is not False and not found.unequal)
        self.standing.store(workers, standing)

        sizes, watch_list = self.sizes.of(workers), self.watch_list.of(workers)
        sizes.learn(found.sizes, found.alike)
        self.sizes.store(workers, sizes)
        if found.directions is not None:
            found.directions.history.learn(found.directions)
            self.directions.store(workers[found.placed], found.directions.history)
        if len(watch_list.weights) and (nominations.any() or watch_list.weights.any()):
            watch_list.learn(found.summaries.watched, nominations, width)
            self.watch_list.store(workers, watch_list)
        return Findings(accusations, workers[different])

    def dismiss(self, workers: Flags) -> None:
        """Drop the evidence towards a verdict on these workers, but not what leaves them out."""
        self.standing.faults[workers] = 0
        self.trials.open = {at: trial for at, trial in self.trials.open.items() if not workers[at]}

    def forget(self, worker: int) -> None:
        for record in self.standing, self.directions, self.sizes, self.watch_list:
            record.forget(worker)
        self.trials.forget(worker)

    def _compare(self, summaries: Summaries, workers: Indices, tensors: Mapping[str, int]) -> Assessment:
        """The measurements, with no signals yet."""
        history, standing, count = self.sizes.of(workers), self.standing.of(workers), len(workers)
        own = np.column_stack([summaries.lengths, np.full(count, -np.inf), summaries.tensors])
        typical = lower_median(history.or_last(own[:, :1])[:, 0])
        if math.isfinite(typical):
            own -= token_allowance(summaries, summaries.lengths - typical)[:, None]
        placed, directions = np.flatnonzero(np.isfinite(summaries.lengths)), None
        distances, together = np.zeros((2, count))
        unequal = bool(standing.unequal[0])
        if len(placed) >= 3 and 2 * len(placed) > count:
            past, ratios = self.directions.of(workers[placed]), own[placed, LENGTH] - typical
            step = measure_geometry(past.changes(summaries.of(placed).directions), ratios, past.copy_streak)
            directions = compare_directions(step, past)
            own[placed, DISTANCE] = np.log(step.change_lengths) + typical
            longer = np.maximum(ratios - np.log(step.lengths), 0)
            near = np.clip(step.distances / step.yardstick, 0.1, 1)
            distances[placed] = np.log(np.maximum(step.farness, near)) + longer
            together[placed] = np.log(np.maximum(step.together, 1)) / 2
            # Averages that have only just started again cannot show that the data are equal.
            if not unequal or lower_median(past.steps) > 2 / (1 - FAST):
                unequal = directions.unequal > (HYSTERESIS if unequal else 1)

        pooled, alike, own_data = self._expectations(summaries, standing, unequal)
        peak, own_tails = self.sizes.typical_peak(), own_data | ((standing.reported > 0) & ~alike)
        return Assessment(
            workers=workers,
            summaries=summaries,
            sizes=compare_sizes(
                own, distances, together, history, tensors, alike=alike, own_tails=own_tails, peak=peak
            ),
            placed=placed,
            directions=directions,
            unequal=unequal,
            pooled=pooled,
            alike=alike,
            own_data=own_data,
            weights=np.ones(count),
            difference=np.zeros(count),
        )

    def _expectations(
        self, summaries: Summaries, standing: Standing, unequal: bool
    ) -> tuple[bool, Flags, Flags]:
        """Whether batches come from one pool, who should be like the others, and who has reason to differ."""
        sources = summaries.batches[:, SOURCE]
        # Workers that shuffle data sets of different sizes do not share one.
        samples = np.where(sources == Source.POOL, summaries.batches[:, SAMPLES], -1)
        in_pool = (sources == Source.POOL) & (samples == lower_median(samples))
        pooled = self.iid is not False and 2 * int(in_pool.sum()) > len(sources)
        own_data = standing.has_own_data() | (self.iid is False)
        if self.iid or pooled:
            own_data |= unequal | (~in_pool & (not self.iid))
            alike = ~own_data
        else:
            own_data |= sources == Source.OWN
            alike = (standing.changed > 0) & ~(own_data | unequal)
        return pooled and not unequal, alike, own_data

    def _confirmed(self, signal: Signal, workers: Indices) -> Signal:
        """An angle to the majority starts a trial, and leaves a worker out only once that bears it out."""
        if signal.level.max() < _TRIAL_LEVELS[signal.test]:
            return signal
        confirmed = self.trials.opposes_majority(signal.test)[workers]
        return signal.at(np.where(confirmed, signal.level, signal.level.clip(max=NEARLY)))

    def _hold_trials(
        self, found: Assessment, standing: Standing, named: Flags, step: int
    ) -> dict[int, Signal]:
        """Returns the workers that a test has rejected, each with the signal that this confirms."""
        workers, trials, rejected = found.workers, self.trials, dict[int, Signal]()
        trials.close(named, step)
        out = found.weights == 0
        grounds = np.array([each.level >= _TRIAL_LEVELS[each.test] for each in found.signals])
        if not (trials.open or grounds.any()):
            return {}
        grounds[[each.test not in ANGLES for each in found.signals]] &= out | ~found.sizes.own_tails
        grounds[[each.test == Test.ADAM for each in found.signals]] &= out | found.alike
        suspects = grounds.any(0) & ~named[workers]
        for i in np.flatnonzero(suspects | np.isin(workers, list(trials.open))).tolist():
            if (trial := trials.open.get(worker := int(workers[i]))) is not None:
                steps = min(standing.stakes[i], step - trial.opened)  # A step may have several passes.
                trial.aim = take_aim(found, i, trial.aim, suspects[i], steps)
            elif trials.make_room(step):
                trials.admit(worker, take_aim(found, i, None, True, 0), step)
            if not suspects[i] or worker not in trials.open:
                continue
            raised = list(compress(found.signals, grounds[:, i]))
            tests = {test for each in raised for test in each.tests}
            standing.stakes[i] += 1
            trials.stake(worker, tests, int(standing.stakes[i]), self.population, step)
            lost = trials.lost(worker)
            # Unlike data oppose each other for a while, so an angle names only a worker that it leaves out.
            raised = [each for each in raised if each.test not in ANGLES or each.level[i] >= 1]
            if confirmed := [each for each in raised if lost[each.tests].any()]:
                # The first with enough to leave it out, or else the strongest.
                rejected[i] = max(confirmed, key=lambda each: min(each.level[i], 1))
        return rejected

    def _accusation(self, found: Assessment, standing: Standing, i: int, signal: Signal | None) -> Accusation:
        """Without a `signal`, it is for the worker's faults."""
        sizes, workers, suspects = found.sizes, found.workers, found.weights == 0
        signal = signal or next(
            each for each in found.signals if each.test == Test.SIZE and each.level[i] >= 1
        )
        kind, reason = signal.kind, signal.explain(i)
        if (
            signal.test == Test.SIZE
            and not signal.differs
            and (standing.outliers[i] > 2.5 or not suspects[i])
        ):
            kind, reason = (
                "bursts",
                f"it has separate bursts far more often than the others, and now {reason}",
            )
        tensors = sizes.worst_tensors(i) if sizes.confined[i] or signal.kind == "tensor" else np.arange(0)
        if signal.test == Test.ADAM:
            watch_list = self.watch_list.of(workers)
            counts = np.bincount(tensor_of(watch_list.watched_columns[watch_list.driven()[i]], sizes.tensors))
            tensors = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        together = np.zeros(len(workers), dtype=bool)
        if found.directions is not None and i in found.placed:
            together = found.spread(found.directions.partners(found.place_of(i))) > 0
        # Only those with strong evidence of their own: a verdict must not point at an honest worker.
        together &= suspects & found.severe & (workers != workers[i])
        names = tuple(sizes.names[at] for at in tensors[:_SHOWN])
        since = int(standing.since[i])
        if (trial := self.trials.open.get(workers[i])) is not None and (kind == "bursts" or not suspects[i]):
            since = min(since, trial.opened) if suspects[i] else trial.opened
        return Accusation(int(workers[i]), since, kind, reason, names, workers[together])


def _spread(signal: Signal, found: Assessment) -> Signal:
    if len(found.placed) == len(found.workers):
        return signal
    return replace(
        signal, level=found.spread(signal.level), explain=lambda i: signal.explain(found.place_of(i))
    )


def _discounted_weights(found: Assessment, step_radius: float, lasting_radius: float, most: float) -> Floats:
    """For data that are unequal by design: clip this step's deviation, and discount a worker that stays far.

    Leaving such a worker out would feed on itself: the model would fit its data ever worse, and it would look
    ever more different. So each keeps some influence, and that is bounded.
    """
    if (directions := found.directions) is None:
        return np.ones(len(found.workers))
    usual, weight = lower_median(directions.shares[1]), lower_median(filled(directions.history.steps, SLOW))
    lasting = (directions.shares[1] + usual) / max(2 * usual, _LEAST_LASTING * weight**2)
    discount = np.clip((lasting / lasting_radius) ** _STEEPNESS, 1, most)
    clipped = np.sqrt(np.maximum(found.distance_ratios[found.placed] / step_radius, 1))
    return found.spread(1 / clipped / discount, 1)
