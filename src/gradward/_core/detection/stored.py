"""The detector's evidence as plain values and tensors, and its transfer between sets of workers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gradward._core.arrays import Floats
from gradward._core.detection.bets import Aim
from gradward._core.detection.detector import Detector
from gradward._core.detection.records import ANGLES, Record, Test
from gradward._core.detection.summaries import CELLS
from gradward._core.detection.trials import Trial

_RECORDS = ("standing", "sizes", "directions", "watch_list")


def save_record(record: object) -> dict[str, Any]:
    """A copy, with tensors for arrays."""
    fields = vars(record).items()
    return {name: torch.tensor(value) if isinstance(value, np.ndarray) else value for name, value in fields}


def fill_record(record: Record, saved: Mapping[str, Any], places: Mapping[int, int], n: int) -> None:
    """Fill a record from the arrays of one for `n` workers. `places` has their positions, then and now."""
    before, now = list(places), list(places.values())
    for name, value in vars(record).items():
        if name in record.SHARED:
            value[:] = checked(saved[name], value.shape)
        else:
            value[now] = checked(saved[name], (n, *value.shape[1:]))[before]


def checked(value: Any, shape: tuple[int, ...]) -> Floats:
    array: Floats = value.cpu().double().numpy() if isinstance(value, torch.Tensor) else value
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"expected finite numbers of shape {shape}")
    return array


def save_detector(detector: Detector) -> dict[str, Any]:
    trials = {
        at: save_record(trial) | {"aim": save_record(trial.aim)} for at, trial in detector.trials.open.items()
    }
    return {name: save_record(getattr(detector, name)) for name in _RECORDS} | {"trials": trials}


def load_detector(saved: Mapping[str, Any], n: int, iid: bool | None) -> Detector:
    """Raises the error of a failed lookup or conversion if `saved` is damaged."""
    detector = Detector(n, iid)
    detector.fit(saved["sizes"]["last"].shape[1] // 2 - 1, len(saved["watch_list"]["weights"]))
    for name in filter(saved.__getitem__, _RECORDS):
        fill_record(getattr(detector, name), saved[name], dict(enumerate(range(n))), n)
    for at, trial in saved["trials"].items():
        aim, wealth = Aim(**trial["aim"]), trial["wealth"].cpu().double().numpy().copy()
        checked(np.maximum(wealth, 0), (len(Test), n))
        checked(np.array([aim.sign, aim.size_floor, aim.centre_length, aim.drift_floor], float), (4,))
        vectors = {name: checked(getattr(aim, name), (CELLS,)).copy() for name in ("centre", "lean")}
        aim = replace(aim, column=max(int(aim.column), 0), **vectors)  # type: ignore[arg-type]
        detector.trials.open[range(n)[at]] = Trial(
            wealth,
            checked(trial["opposition"], (len(ANGLES), n)).copy(),
            int(trial["opened"]),
            int(trial["suspected"]),
            aim,
        )
    return detector


def copy_detector(old: Detector, new: Detector, places: Mapping[int, int]) -> None:
    """Give `new` what `old` knows of the workers in `places`, which has their positions in each."""
    if old.sizes.tensors:
        new.fit(old.sizes.tensors, len(old.watch_list.weights))
        for name in _RECORDS:
            fill_record(getattr(new, name), vars(getattr(old, name)), places, old.n)
    else:  # It has compared no gradients yet.
        fill_record(new.standing, vars(old.standing), places, old.n)
    new.population = max(new.population, old.population)
    before, now, trials = list(places), list(places.values()), new.trials.open
    for position, place in places.items():
        known = trials.pop(place, None)
        if (trial := old.trials.open.get(position)) is not None:
            new.trials.admit(place, trial.aim, trial.opened)
            wealth, opposition = (known or trials[place]).wealth, (known or trials[place]).opposition
            wealth[:, now], opposition[:, now] = trial.wealth[:, before], trial.opposition[:, before]
            trials[place] = replace(trial, wealth=wealth, opposition=opposition)
