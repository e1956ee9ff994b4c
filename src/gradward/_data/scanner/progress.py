"""Progress on standard error: a bar on a terminal, and otherwise a line now and then."""

import contextlib
import time
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console

from gradward._data.screening.samples import Progress

_QUIET_SECONDS = 10


@contextlib.contextmanager
def reporting(wanted: bool | Progress) -> Iterator[Progress]:
    if callable(wanted):
        yield wanted
        return
    log = Console(stderr=True, markup=False, emoji=False, highlight=False)
    if not wanted:
        yield lambda *_: None
    elif not log.is_terminal:
        yield _Lines(log)
    else:
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
        )
        with bars.Progress(*columns, console=log, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("Opening", total=None)
            yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)


class _Lines:
    def __init__(self, log: Console) -> None:
        self._log, self._stage, self._said = log, "", 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage or time.monotonic() - self._said > _QUIET_SECONDS:
            self._stage, self._said = stage, time.monotonic()
            self._log.print(f"{stage}: {done / total:.0%}" if done and total else stage, soft_wrap=True)
