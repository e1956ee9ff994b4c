"""Every task by name."""

from pathlib import Path

from gradward._base.errors import ConfigError, unknown
from gradward._sim.arena.language import language_task
from gradward._sim.arena.records import RunSettings
from gradward._sim.arena.task import Task, classifier_task, user_task
from gradward._sim.datasets import DATASETS, LANGUAGE

TASKS = (*DATASETS, LANGUAGE)
TEXTS_IN_A_BATCH = 10


def builtin_task(name: str, folder: Path | None = None) -> Task:
    if name not in TASKS:
        raise ConfigError(f"{unknown('task', name, TASKS)} Give your own as module:function.")
    if name != LANGUAGE:
        return classifier_task(name, folder)
    if folder is not None:
        raise ConfigError("A data folder is for fashion-mnist. The language task's text comes with Python.")
    return language_task()


def load_task(name: str, folder: Path | None = None) -> Task:
    """A built-in task by name, or the user's as `module:function`."""
    if ":" not in name:
        return builtin_task(name, folder)
    if folder is not None:
        raise ConfigError("A data folder is for fashion-mnist. Your own task loads its own data.")
    return user_task(name)


def default_batch(name: str) -> int:
    """The samples for each worker at each step of this task."""
    return TEXTS_IN_A_BATCH if name == LANGUAGE else RunSettings.batch
