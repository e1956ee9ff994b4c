"""Attacks against defences, simulated in one process."""

from gradward._sim.arena.defences import Defence, make_defence
from gradward._sim.arena.record import NO_ATTACK, Record, Settings
from gradward._sim.arena.simulation import run
from gradward._sim.arena.store import Store, run_key
from gradward._sim.arena.task import Task, builtin_task

__all__ = [
    "NO_ATTACK",
    "Defence",
    "Record",
    "Settings",
    "Store",
    "Task",
    "builtin_task",
    "make_defence",
    "run",
    "run_key",
]
