"""Runs a pass's tasks: on this machine's cores, or wherever one of datatrove's executors sends them."""

import gc
import os
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.files import write_atomically
from gradward._base.text import printable
from gradward._data.scanner.streaming.passes import Task
from gradward._data.screening.samples import Progress

_POLL_SECONDS = 1
_MAX_CLUSTER_TASKS = 1000  # Slurm's usual limit on an array.


@dataclass(frozen=True)
class Engine:
    """`executor` makes a datatrove executor from `pipeline`, `tasks` and `logging_dir`."""

    workers: int | None
    executor: Callable[..., Any] | None
    folder: Path
    progress: Progress

    def run(self, stage: str, tasks: Sequence[Task]) -> None:
        """Runs those that have no result yet."""
        waiting = [task for task in tasks if not task.result.exists()]
        self.progress(stage, len(tasks) - len(waiting), len(tasks))
        if waiting and self.executor:
            self._on_cluster(self.executor, stage, waiting, len(tasks))
            return
        workers = min(self.workers or joblib.cpu_count(), len(waiting)) or 1
        pool = joblib.Parallel(workers, backend="loky", return_as="generator_unordered", batch_size=1)
        results = pool(joblib.delayed(_run_for)(os.getpid(), task) for task in waiting)
        for done, _ in enumerate(results, len(tasks) - len(waiting) + 1):
            self.progress(stage, done, len(tasks))

    def _on_cluster(
        self, executor: Callable[..., Any], stage: str, tasks: Sequence[Task], total: int
    ) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        logs = Path(
            tempfile.mkdtemp(prefix="logs-", dir=self.folder)
        )  # Or it would skip ranks of an earlier run.
        step, failure = _Step(tasks, logs / "failure.txt"), logs / "failure.txt"
        try:
            job = executor(pipeline=[step], tasks=min(len(tasks), _MAX_CLUSTER_TASKS), logging_dir=str(logs))
        except TypeError as error:
            raise ConfigError(
                f"`executor` must make a datatrove executor from pipeline, tasks and logging_dir: {error}. "
                "Bind its other arguments with functools.partial."
            ) from None
        job.run()
        # Slurm's executor returns as soon as it has submitted the job.
        while True:
            left = sum(not task.result.exists() for task in tasks)
            self.progress(stage, total - left, total)
            if not left:
                return
            if failure.exists():
                cause = printable(failure.read_text().strip().rpartition("\n")[2])
                raise ArtefactError(
                    f"A task failed: {cause}. Its logs are in {printable(logs)}. Scan again to resume."
                )
            time.sleep(_POLL_SECONDS)


@dataclass(frozen=True)
class _Step:
    """A datatrove pipeline step: each rank takes its share of the tasks."""

    tasks: Sequence[Task]
    failure: Path

    def __call__(self, data: object = None, rank: int = 0, world_size: int = 1) -> None:
        try:
            for task in self.tasks[rank::world_size]:
                if not task.result.exists():
                    task.run()
        except Exception:
            write_atomically(self.failure, traceback.format_exc().encode(errors="backslashreplace"))
            raise


_watching = threading.Lock()


def _run_for(parent: int, task: Task) -> None:
    if os.getpid() != parent:
        gc.set_threshold(1_000_000)  # A window is many small tuples without cycles.
        if _watching.acquire(blocking=False):
            threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    task.run()


def _exit_with(parent: int) -> None:
    """A worker whose scan was killed would otherwise wait for more work for minutes."""
    if os.name == "posix":  # Elsewhere the parent may be a launcher, and its id never changes.
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS / 4)
        os._exit(1)
