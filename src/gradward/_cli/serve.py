"""`gradward serve`."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._cli.options import Json
from gradward._cli.output import COULD_NOT_GO_ON, print_json, print_lines, say

_UNSAID = "metric", "job_failed"  # Too many; and the last message, which says the same.


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = printable(record.getMessage().removeprefix("gradward: "))
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname.lower()}: {text}"


def serve(
    job: Annotated[Path, typer.Argument(metavar="JOB.TOML", help="The job's settings.")],
    as_json: Json = False,
) -> None:
    """Run a parameter server, for workers that may be wholly hostile.

    Ctrl-C or SIGTERM saves a checkpoint and stops, with exit code 3. The same command goes on from there.
    A job that diverges or makes no progress exits with 3 as well.
    """
    if sys.platform == "win32":
        raise ConfigError("gradward serve needs Linux or macOS. Its workers may run on Windows.")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or strangers' failed handshakes would fill the log.
    from gradward._server.config import read_config
    from gradward._server.runtime.server import Server

    config = read_config(job)
    log, handler = logging.getLogger("gradward"), logging.StreamHandler()
    handler.setFormatter(_Lines())
    handler.addFilter(lambda record: getattr(getattr(record, "event", None), "kind", "") not in _UNSAID)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    server = Server(config)
    guard, spec, least = server.job.guard, config.spec, server.job.least_workers

    def listening(address: object) -> None:
        for line in str(guard.summary()).splitlines()[1:]:
            log.info("%s", line)
        log.info("Listening on %s for %d workers. A step needs %d.", address, spec.planned, least)

    server.run(listening)
    named = {str(worker): str(verdict) for worker, verdict in guard.named.items()}
    model = server.model_file and str(server.model_file)
    step, failure = guard.steps, server.job.failure
    finished = server.job.finished and failure is None
    weights = f"The model is {printable(model)}." if model else f"No model was written at step {step:,}."
    if as_json:
        print_json({"finished": finished, "step": step, "named": named, "model": model, "failure": failure})
    elif finished:
        print_lines(
            [f"Finished after {step:,} steps. {weights}", server.job.progress.describe(), *named.values()]
        )
    elif failure is None:
        print_lines([f"Stopped and saved at step {step:,}. The same command goes on from there. {weights}"])
    else:
        print_lines([f"Failed after {step:,} steps. {weights}", *named.values()])
    if failure is not None:
        say(f"Error: {failure}")
    if not finished:  # Or a supervisor would take the job for complete.
        raise typer.Exit(COULD_NOT_GO_ON)
