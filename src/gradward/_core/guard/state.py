"""A guard's state as plain values and tensors, which `torch.load(weights_only=True)` accepts."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from gradward._base.errors import ArtefactError
from gradward._base.events import Verdict
from gradward._core.aggregation.rows import Layout
from gradward._core.detection.adam import WatchList
from gradward._core.detection.detector import Detector
from gradward._core.detection.stored import (
    copy_detector,
    fill_record,
    load_detector,
    save_detector,
    save_record,
)
from gradward._core.detection.summaries import Summariser
from gradward._core.guard.admission import Admission
from gradward._core.guard.checkpoint_history import CheckpointHistory
from gradward._core.guard.combining import Momentum
from gradward._core.guard.engine import Engine
from gradward._core.guard.loss_monitor import LossMonitor
from gradward._core.guard.roster import Placement, Roster, can_be_proof, verdict_fields
from gradward._core.guard.tally import Overflows, Tally

FORMAT, VERSION = "gradward.guard", 3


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
        # It also refuses a checkpoint that lacks a key, so all that version 1 lacks shares one that it has.
        # In a tuple, tensors may also change their shapes with the number of ranks.
        "away": (
            away,
            save_record(engine.tally),
            save_detector(detector),
            *map(save_record, (engine.admission, engine.overflows)),
        ),
        "previous": None if engine.previous is None else engine.previous.to("cpu", copy=True),
        # The rest covers one shard's columns, and differs from rank to rank.
        "shard": _key_owner(engine),
        "key": engine.summariser.sketcher.key.hex(),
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


def without_keys(state: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a state that all ranks have in common. It holds no secret, and nothing that needs one."""
    shared: dict[str, Any] = {**state, "shard": [], "key": "", "momentum": None}
    if state.get("version") == VERSION:
        with reading_state():
            away, tally, evidence, *rest = state["away"]
            shared["away"] = away, tally, {**evidence, "directions": {}}, *rest
    return shared


def for_any_model(state: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a state that is about the workers, whatever their gradients hold."""
    return {**without_keys(state), "width": None, "previous": None}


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
    after = list(places.values())
    copy_detector(old.detector, new.detector, places)
    fill_record(new.tally, vars(old.tally), places, old.n)
    new.summariser = old.summariser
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
    n, (away, *more) = len(state["workers"]), [state["away"]] if state["version"] == 1 else state["away"]
    engine.roster, engine.passes = _roster(old.roster, state, away, places), (1, 1)
    engine.tally, engine.overflows = Tally.blank(old.n), Overflows.blank(old.n)
    if (overflows := more[3] if state["version"] == VERSION else state.get("overflows")) is not None:
        fill_record(engine.overflows, overflows, places, n)
    if more:
        fill_record(engine.tally, more[0], places, n)
    else:
        engine.tally.sent[:] = engine.steps > 0
    # Earlier versions measured other things, so only their verdicts carry over.
    engine.detector, current = Detector(old.n, old.settings.iid), state["version"] == VERSION
    engine.admission = Admission.blank(old.n)
    if current:
        fill_record(engine.admission, more[2], places, n)
        copy_detector(load_detector(more[1], n, old.settings.iid), engine.detector, places)
    if width is None:  # The watched weights may be another model's.
        engine.detector.watch_list = WatchList.blank(old.n, len(engine.detector.watch_list.weights))

    # Another rank's key is not ours to use. The averages of sketches then start again.
    mine = list(state["shard"]) == _key_owner(old) and places == dict(enumerate(range(old.n)))
    engine.lost_sketches = not mine
    engine.summariser = Summariser(bytes.fromhex(state["key"]) if mine else old.summariser.sketcher.key)

    engine.previous = engine.momentum = None
    if state["previous"] is not None and old.keeps_previous:
        engine.previous = _checked(state["previous"], (width,)).clone()
    if (saved := state["momentum"]) is not None and old.settings.momentum and mine:
        layout = Layout(tuple((_count(a), _count(b)) for a, b in saved["runs"]), width, str(saved["plan"]))
        shape = (old.n, sum(length for _, length in layout.runs))
        engine.momentum = Momentum(_checked(saved["averages"], shape).clone(), layout)
    return engine


def _key_owner(engine: Engine) -> list[int]:
    return [-1 if engine.shares_key else engine.shard, engine.shards]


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
    roster = Roster(old.workers, old.placements, listener=old.listener, parts=old.parts)
    verdicts = {state["workers"].index(saved["worker"]): verdict_of(saved) for saved in state["verdicts"]}
    if not set(state["proven"]) <= set(verdicts):
        raise ValueError("a proven worker has no verdict")

    def bring_back(position: int, verdict: Verdict, proven: bool) -> None:
        roster.verdicts[position] = replace(verdict, worker=old.workers[position])
        if proven and can_be_proof(verdict):
            roster.proven.add(position)

    def follow(seat: Placement, verdict: Verdict, proven: bool) -> None:
        if (position := roster.heir(seat, verdict)) is None or position in roster.verdicts:
            roster.named_elsewhere[seat] = verdict, proven
        else:
            bring_back(position, verdict, proven)

    for before in sorted(verdicts, key=lambda each: each not in places):
        if before in places:
            bring_back(places[before], verdicts[before], before in state["proven"])
        else:
            follow(Placement(*state["seats"][before]), verdicts[before], before in state["proven"])
    for fields, saved, proven in away:
        follow(Placement(*fields), verdict_of(saved), bool(proven))
    return roster


def verdict_of(saved: Mapping[str, Any]) -> Verdict:
    return Verdict(**{**saved, "parameters": tuple(saved["parameters"])})


def _checked(value: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if value.shape != shape or not value.is_floating_point() or not value.isfinite().all():
        raise ValueError(f"expected finite numbers of shape {tuple(shape)}")
    return value


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is no count")
    return value
