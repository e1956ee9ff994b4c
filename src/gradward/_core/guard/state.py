"""A guard's state as plain values and tensors, which `torch.load(weights_only=True)` accepts."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gradward._base.errors import ArtefactError
from gradward._base.events import Verdict
from gradward._core.aggregation.rows import Layout
from gradward._core.detection.detector import Detector
from gradward._core.detection.history import stored_fields
from gradward._core.detection.sketch import Sketcher
from gradward._core.guard.checkpoint_history import CheckpointHistory
from gradward._core.guard.combining import Momentum
from gradward._core.guard.engine import Engine
from gradward._core.guard.exemptions import Exemptions
from gradward._core.guard.loss_monitor import LossMonitor
from gradward._core.guard.roster import Placement, Roster, can_be_proof, verdict_fields
from gradward._core.guard.tally import Overflows, Tally

FORMAT, VERSION = "gradward.guard", 2
# How many of a record's leading axes run over the workers, where that is not one.
_WORKER_AXES = {"cosines": 2, "unequal": 0, "refilling": 0, "rare": 0, "longest": 0}


class Restored(NamedTuple):
    """A saved state that has been checked, and that no guard has taken over yet."""

    engine: Engine
    loss_monitor: LossMonitor
    checkpoint_history: CheckpointHistory
    origin: str | None  # Where in the audit log it was saved.


def save_state(engine: Engine) -> dict[str, Any]:
    detector, roster, momentum = engine.detector, engine.roster, engine.momentum
    away = tuple(
        [list(placement), verdict_fields(v), proven]
        for placement, (v, proven) in roster.named_elsewhere.items()
    )
    return {
        "format": FORMAT,
        "version": VERSION,
        "workers": list(roster.workers),
        "seats": roster.placements and [list(placement) for placement in roster.placements],
        "width": engine.width,
        "steps": engine.steps,
        # Tuples, since torch.distributed.checkpoint takes lists apart, and then needs them equally long.
        "verdicts": tuple(map(verdict_fields, roster.verdicts.values())),
        "proven": sorted(roster.proven),
        # It also refuses a checkpoint that lacks a key, so the tally shares one that version 1 has.
        "away": (away, _tensors(engine.tally)),
        "overflows": _tensors(engine.overflows),
        "excuses": _tensors(engine.exemptions),
        "history": _tensors(detector.history),
        "case": _tensors(detector.counts),
        "previous": None if engine.previous is None else engine.previous.to("cpu", copy=True),
        # The rest covers one shard's columns, and differs from rank to rank.
        "shard": [engine.shard, engine.shards],
        "key": detector.sketcher.key.hex(),
        "trails": _tensors(detector.deviations),
        "momentum": momentum
        and {
            "averages": momentum.averages.to("cpu", copy=True),
            "runs": [list(run) for run in momentum.layout.runs],
            "plan": momentum.layout.plan,
        },
    }


@torch.inference_mode(False)
def restore_state(engine: Engine, state: Any) -> Restored:
    """An engine with the settings of `engine` and the saved state. `engine` itself is not touched."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ArtefactError("This is not a guard's state. Pass what guard.state_dict() returned.")
    if state.get("version") not in range(1, VERSION + 1):
        raise ArtefactError(
            f"This state has format version {state.get('version')!r}, and this gradward reads up to version "
            f"{VERSION}. Upgrade gradward."
        )
    with reading_state():
        return Restored(
            _restored(engine, state),
            LossMonitor.restored(state["vitals"]),
            CheckpointHistory.restored(state["way_back"]),
            state.get("origin"),
        )


@contextlib.contextmanager
def reading_state() -> Iterator[None]:
    """Turns the errors that a malformed state causes into an `ArtefactError`."""
    try:
        yield
    except ArtefactError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ArtefactError(f"The guard's state is damaged ({error!r}). Load another checkpoint.") from error


def copy_evidence(old: Engine, new: Engine) -> None:
    """Give `new` what `old` knows of the job, and of the workers that both have."""
    now = {worker: position for position, worker in enumerate(new.settings.workers)}
    places = {before: now[worker] for before, worker in enumerate(old.settings.workers) if worker in now}
    before, after = list(places), list(places.values())
    for name in "history", "counts":
        _copy_by_worker(getattr(new.detector, name), _tensors(getattr(old.detector, name)), places, old.n)
    _copy_by_worker(new.tally, _tensors(old.tally), places, old.n)
    deviations, theirs = new.detector.deviations, old.detector.deviations
    deviations.averages[:, after] = theirs.averages[:, before]
    deviations.last[after], deviations.autocorrelation[after] = (
        theirs.last[before],
        theirs.autocorrelation[before],
    )
    new.detector.sketcher = old.detector.sketcher
    new.steps, new.previous = old.steps, old.previous
    if old.momentum is not None:
        averages = old.momentum.averages
        if new.momentum is None:
            new.momentum = Momentum(averages.new_zeros((new.n, averages.shape[1])), old.momentum.layout)
        for source, target in places.items():
            new.momentum.averages[target] = averages[source]
    roster, kept = new.roster, set(after)
    roster.emitted_once, roster.listener = old.roster.emitted_once, old.roster.listener
    verdicts = {places[at]: verdict for at, verdict in old.roster.verdicts.items() if at in places}
    roster.verdicts = {at: verdict for at, verdict in roster.verdicts.items() if at not in kept} | verdicts
    roster.proven = (roster.proven - kept) | {places[at] for at in old.roster.proven if at in places}


def _restored(old: Engine, state: Mapping[str, Any]) -> Engine:
    width, places = state["width"], _places(old, state)
    if None not in (width, old.width) and width != old.width:
        raise ArtefactError(
            f"This state is for gradients of {width} values, not {old.width}. It belongs to another model."
        )
    engine = copy.copy(old)
    engine.steps, engine.width = _count(state["steps"]), old.width if width is None else _count(width)
    away, tally = (state["away"], None) if state["version"] == 1 else state["away"]
    engine.roster, engine.tally = _roster(old.roster, state, away, places), Tally.blank(old.n)
    engine.passes = 1, 1
    detector = engine.detector = Detector(old.n, old.settings.iid, old.detector.sketcher.key, old.shards)
    engine.overflows, engine.exemptions = (
        Overflows.blank(old.n),
        Exemptions.blank(old.n, len(old.exemptions.rare)),
    )
    records: dict[str, object] = {
        "history": detector.history,
        "case": detector.counts,
        "overflows": engine.overflows,
    }
    if len(state["excuses"]["rare"]) == len(old.exemptions.rare):
        records["excuses"] = engine.exemptions
    for name, record in records.items():
        _copy_by_worker(record, state[name], places, len(state["workers"]))
    if tally is None:
        engine.tally.sent[:] = detector.history.length > 0
    else:
        _copy_by_worker(engine.tally, tally, places, len(state["workers"]))

    # Another rank's sketches are of other columns, and its key is not ours to use. They refill as we go.
    mine = list(state["shard"]) == [old.shard, old.shards] and places == dict(enumerate(range(old.n)))
    engine.lost_sketches = not mine
    if mine:
        for name, value in stored_fields(detector.deviations).items():
            value.copy_(_checked(state["trails"][name], value.shape))
        detector.sketcher = Sketcher(bytes.fromhex(state["key"]), detector.sketcher.cells)

    engine.previous = engine.momentum = None
    if state["previous"] is not None and old.keeps_previous:
        engine.previous = _checked(state["previous"], (width,)).clone()
    if (saved := state["momentum"]) is not None and old.settings.momentum and mine:
        layout = Layout(tuple((_count(a), _count(b)) for a, b in saved["runs"]), width, str(saved["plan"]))
        shape = (old.n, sum(length for _, length in layout.runs))
        engine.momentum = Momentum(_checked(saved["averages"], shape).clone(), layout)
    return engine


def _places(engine: Engine, state: Mapping[str, Any]) -> dict[int, int]:
    """The present position of each saved worker that is still here. A job's are known by placement."""
    placements = engine.roster.placements
    if placements is not None and state["seats"] is not None:
        now = {placement: position for position, placement in enumerate(placements)}
        saved = [Placement(*placement) for placement, _ in zip(state["seats"], state["workers"], strict=True)]
        return {position: now[placement] for position, placement in enumerate(saved) if placement in now}
    if tuple(state["workers"]) != engine.settings.workers:
        raise ArtefactError(
            f"This state is for {len(state['workers'])} workers, and this guard has {engine.n} or names them "
            "differently. Resume with the same workers, or start with a fresh guard."
        )
    return dict(enumerate(range(engine.n)))


def _roster(old: Roster, state: Mapping[str, Any], away: Any, places: dict[int, int]) -> Roster:
    roster = Roster(old.workers, old.placements, listener=old.listener)
    verdicts = {state["workers"].index(saved["worker"]): verdict_of(saved) for saved in state["verdicts"]}
    if not set(state["proven"]) <= set(verdicts):
        raise ValueError("a proven worker has no verdict")

    def bring_back(position: int, verdict: Verdict, proven: bool) -> None:
        roster.verdicts[position] = replace(verdict, worker=old.workers[position])
        if proven and can_be_proof(verdict):
            roster.proven.add(position)

    for before, verdict in verdicts.items():
        if before in places:
            bring_back(places[before], verdict, before in state["proven"])
        else:
            roster.named_elsewhere[Placement(*state["seats"][before])] = verdict, before in state["proven"]
    for fields, saved, proven in away:
        placement = Placement(*fields)
        if old.placements and placement in old.placements:
            bring_back(old.placements.index(placement), verdict_of(saved), proven)
        else:
            roster.named_elsewhere[placement] = verdict_of(saved), bool(proven)
    return roster


def verdict_of(saved: Mapping[str, Any]) -> Verdict:
    return Verdict(**{**saved, "parameters": tuple(saved["parameters"])})


def _tensors(record: object) -> dict[str, torch.Tensor]:
    return {
        name: torch.as_tensor(value).to("cpu", copy=True) for name, value in stored_fields(record).items()
    }


def _copy_by_worker(
    record: object, saved: Mapping[str, torch.Tensor], places: dict[int, int], n: int
) -> None:
    """Fill a blank record from one that was saved for `n` workers."""
    before, now = np.array(list(places), dtype=np.int64), np.array(list(places.values()), dtype=np.int64)
    for name, value in stored_fields(record).items():
        axes = _WORKER_AXES.get(name, 1)
        old = _checked(saved[name], (n,) * axes + value.shape[axes:]).cpu().numpy()
        value[np.ix_(*[now] * axes)] = old[np.ix_(*[before] * axes)]


def _checked(value: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if value.shape != shape or not value.is_floating_point() or not value.isfinite().all():
        raise ValueError(f"expected finite numbers of shape {tuple(shape)}")
    return value


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is no count")
    return value
