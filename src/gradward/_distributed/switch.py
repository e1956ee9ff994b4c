"""The environment variable with which an operator turns the guard down, without touching the script."""

import os
import sys

from gradward._base.errors import unknown
from gradward._core.guard.engine import Engine
from gradward._core.guard.notices import NOTICES

VARIABLE = "GRADWARD_MODE"
MODES = ("on", "watch", "off")


def read_mode() -> str:
    mode = os.environ.get(VARIABLE, "").strip().lower() or "on"
    if mode not in MODES:
        raise unknown(f"{VARIABLE}", mode, MODES)
    return mode


def proclaim(mode: str, engine: Engine) -> None:
    if mode == "on":
        return
    engine.roster.notice("switched", engine.steps, mode=mode)
    if engine.shard == 0:  # Many jobs silence their libraries' logs, and this must not be missed.
        rule = "!" * 79
        print(
            f"{rule}\ngradward: {NOTICES['switched'].format(mode=mode)}\n{rule}", file=sys.stderr, flush=True
        )
