"""`gradward arena`: Byzantine attacks against defences, on a cluster simulated in one process."""

from gradward._sim.arena.catalogue import builtin_task, default_batch
from gradward._sim.arena.defences import Defence, make_defence
from gradward._sim.arena.records import NO_ATTACK, ResultStore, RunRecord, RunSettings, run_key
from gradward._sim.arena.simulation import StepTrace, simulate
from gradward._sim.arena.task import Task

__all__ = [
    "NO_ATTACK",
    "Defence",
    "ResultStore",
    "RunRecord",
    "RunSettings",
    "StepTrace",
    "Task",
    "builtin_task",
    "default_batch",
    "make_defence",
    "run_key",
    "simulate",
]
