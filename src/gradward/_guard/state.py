"""A guard's state as plain values and tensors, which `torch.load(weights_only=True)` accepts."""

import copy
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from gradward._aggregation.layout import Layout
from gradward._detection.detector import Detector
from gradward._detection.sketch import Sketcher
from gradward._errors import ArtefactError
from gradward._events import Verdict
from gradward._guard.engine import Engine
from gradward._guard.momentum import Momentum
from gradward._guard.roster import Roster

FORMAT, VERSION = "gradward.guard", 1


def save(engine: Engine) -> dict[str, Any]:
    detector, roster, momentum = engine.detector, engine.roster, engine.momentum
    return {
        "format": FORMAT,
        "version": VERSION,
        "workers": list(roster.workers),
        "width": engine.width,
        "steps": engine.steps,
        "verdicts": [
            {**asdict(verdict), "parameters": list(verdict.parameters)}
            for verdict in roster.verdicts.values()
        ],
        "proven": sorted(roster.proven),
        "history": _tensors(detector.history),
        "case": _tensors(detector.case),
        "previous": None if engine.previous is None else engine.previous.to("cpu", copy=True),
        # The rest covers one shard's columns, and differs from rank to rank.
        "shard": [engine.shard, engine.shards],
        "key": detector.sketcher.key.hex(),
        "trails": _tensors(detector.trails),
        "momentum": momentum
        and {
            "averages": momentum.averages.to("cpu", copy=True),
            "runs": [list(run) for run in momentum.layout.runs],
            "plan": momentum.layout.plan,
        },
    }


@torch.inference_mode(False)
def restored(engine: Engine, state: Any) -> Engine:
    """An engine with the settings of `engine` and the saved state. `engine` itself is not touched."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ArtefactError("This is not a guard's state. Pass what guard.state_dict() returned.")
    if state.get("version") != VERSION:
        raise ArtefactError(
            f"This state has format version {state.get('version')!r}, and this gradward reads version "
            f"{VERSION}. Upgrade gradward."
        )
    try:
        return _restored(engine, state)
    except ArtefactError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ArtefactError(f"The guard's state is damaged ({error!r}). Load another checkpoint.") from error


def _restored(old: Engine, state: Mapping[str, Any]) -> Engine:
    workers, width = old.settings.workers, state["width"]
    if tuple(state["workers"]) != workers:
        raise ArtefactError(
            f"This state is for {len(state['workers'])} workers, and this guard has {old.n} or names them "
            "differently. Resume with the same workers, or start with a fresh guard."
        )
    if None not in (width, old.width) and width != old.width:
        raise ArtefactError(
            f"This state is for gradients of {width} values, not {old.width}. It belongs to another model."
        )
    engine = copy.copy(old)
    engine.steps, engine.width = _count(state["steps"]), old.width if width is None else _count(width)
    verdicts = [Verdict(**{**saved, "parameters": tuple(saved["parameters"])}) for saved in state["verdicts"]]
    named = {workers.index(verdict.worker): verdict for verdict in verdicts}
    if not set(state["proven"]) <= set(named):
        raise ValueError("a proven worker has no verdict")
    engine.roster = Roster(workers, named, set(state["proven"]))

    detector = engine.detector = Detector(old.n, old.settings.iid, old.detector.sketcher.key, old.shards)
    _fill(detector.history, state["history"])
    _fill(detector.case, state["case"])
    # Another rank's sketches are of other columns, and its key is not ours to use. They refill as we go.
    mine = list(state["shard"]) == [old.shard, old.shards]
    engine.lost_sketches = not mine
    if mine:
        _fill(detector.trails, state["trails"])
        detector.sketcher = Sketcher(bytes.fromhex(state["key"]), detector.sketcher.cells)

    engine.previous = engine.momentum = None
    if state["previous"] is not None and old.keeps_previous:
        engine.previous = _checked(state["previous"], (width,)).clone()
    if (saved := state["momentum"]) is not None and old.settings.momentum:
        if not mine:
            raise ArtefactError(
                f"With worker momentum each rank must load the state that it saved itself, and this is rank "
                f"{state['shard'][0]}'s. Save guard.state_dict() on every rank."
            )
        layout = Layout(tuple((_count(a), _count(b)) for a, b in saved["runs"]), width, str(saved["plan"]))
        shape = (old.n, sum(length for _, length in layout.runs))
        engine.momentum = Momentum(_checked(saved["averages"], shape).clone(), layout)
    return engine


def _tensors(record: object) -> dict[str, torch.Tensor]:
    return {name: torch.as_tensor(value).to("cpu", copy=True) for name, value in vars(record).items()}


def _fill(record: object, saved: Mapping[str, torch.Tensor]) -> None:
    for name, value in vars(record).items():
        torch.as_tensor(value, device="cpu").copy_(_checked(saved[name], value.shape))


def _checked(value: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if value.shape != shape or not value.is_floating_point() or not value.isfinite().all():
        raise ValueError(f"expected finite numbers of shape {tuple(shape)}")
    return value


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is no count")
    return value
