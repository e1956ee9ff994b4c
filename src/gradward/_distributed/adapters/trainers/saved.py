"""A guard's state while no job holds it."""

import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gradward._base.errors import ArtefactError
from gradward._base.files import write_atomically
from gradward._core import Engine, Guard, Placement, without_keys
from gradward._distributed.options import JobOptions

State = Mapping[str, Any]


def reader(state: State) -> Guard:
    """A guard for the saved workers that never steps. Raises `ArtefactError` if the state is unfit."""
    try:
        workers = tuple(state["workers"])
        placements = state["seats"] and tuple(Placement(*placement) for placement in state["seats"])
        settings = replace(JobOptions().check(len(workers)).settings, workers=workers)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ArtefactError("This is not a guard's state. Pass what guard.state_dict() returned.") from error
    guard = Guard.around(Engine(settings, None, 0, placements))
    guard.load_state_dict(without_keys(state))
    return guard


def write(path: Path, value: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    write_atomically(path, buffer.getvalue())


def read(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file fails in too many ways to list.
        raise ArtefactError(
            f"The guard's state in {path} cannot be read. Resume from another checkpoint, or delete this "
            "file to start with a fresh guard."
        ) from error
