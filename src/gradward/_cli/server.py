"""`gradward serve` and `gradward admin`: run a parameter server, and operate it."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from gradward._base.errors import ConfigError, RefusedError, WorkerLostError
from gradward._base.text import plural, printable
from gradward._cli.groups import Group
from gradward._cli.options import Json, argument, option
from gradward._cli.output import COULD_NOT_GO_ON, print_result, say

admin = Group("admin", "Look at a running server, and bar or pardon its workers.")

Name = Annotated[str, argument("NAME", "The name in the certificate.")]
Address = Annotated[str, option("HOST:PORT", "The server.", envvar="GRADWARD_SERVER")]
Folder = Annotated[Path, option("FOLDER", "An operator's credentials.", envvar="GRADWARD_CREDENTIALS")]
_LOCAL = "localhost"
_STATUS_SECONDS, _CHANGE_SECONDS = 30.0, 600.0  # A change waits for the step, or the checkpoint, in progress.
_UNLOGGED = "metric", "job_failed"  # The first is too frequent, and the last message repeats the second.


class _LineFormatter(logging.Formatter):
    """Formats a log record as one escaped line, with its time and level."""

    def format(self, record: logging.LogRecord) -> str:
        text = printable(record.getMessage().removeprefix("gradward: "))
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname.lower()}: {text}"


def serve(
    job: Annotated[Path, argument("JOB.TOML", "The job's settings.")],
    as_json: Json = False,
) -> None:
    """Run a parameter server, for workers that may be wholly hostile.

    Ctrl-C or SIGTERM saves a checkpoint and stops, with exit code 3. The same command goes on from there.
    A job that diverges or makes no progress exits with 3 as well.
    """
    if sys.platform == "win32":
        raise ConfigError("gradward serve needs Linux or macOS. Its workers may run on Windows.")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or strangers' failed handshakes would fill the log.
    from gradward._server import Server, read_config

    config = read_config(job)
    log, handler = logging.getLogger("gradward"), logging.StreamHandler()
    handler.setFormatter(_LineFormatter())
    handler.addFilter(lambda record: getattr(getattr(record, "event", None), "kind", "") not in _UNLOGGED)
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
    named = {str(worker): str(verdict) for worker, verdict in guard.membership.named.items()}
    model = server.model_file and str(server.model_file)
    step, failure = guard.membership.steps, server.job.failure
    finished = server.job.finished and failure is None
    weights = f"The model is {printable(model)}." if model else f"No model was written at step {step:,}."
    if finished:
        lines = [f"Finished after {step:,} steps. {weights}", server.job.progress.describe(), *named.values()]
    elif failure is None:
        lines = [f"Stopped and saved at step {step:,}. The same command goes on from there. {weights}"]
    else:
        lines = [f"Failed after {step:,} steps. {weights}", *named.values()]
    document = {"finished": finished, "step": step, "named": named, "model": model, "failure": failure}
    print_result(as_json, document, lines)
    if failure is not None:
        say(f"Error: {failure}")
    if not finished:  # Or a supervisor would take the job for complete.
        raise typer.Exit(COULD_NOT_GO_ON)


@admin.command()
def status(credentials: Folder, server: Address = _LOCAL, as_json: Json = False) -> None:
    """Show the step, the quorum and each worker's standing."""
    from gradward._server import Header

    body = _request(server, credentials, _STATUS_SECONDS, op="status")[1]
    found = Header(body, len(body)).fields
    print_result(as_json, found, map(printable, _status_lines(found)))


@admin.command()
def evict(
    name: Name,
    credentials: Folder,
    server: Address = _LOCAL,
    reason: Annotated[str | None, option("TEXT", "For the audit log. The worker is not told.")] = None,
    as_json: Json = False,
) -> None:
    """Bar a worker from this job, whatever certificate it has under that name."""
    _change(server, credentials, as_json, op="evict", name=name, reason=reason)


@admin.command()
def pardon(name: Name, credentials: Folder, server: Address = _LOCAL, as_json: Json = False) -> None:
    """Let a named or evicted worker back in, with a clean record. It also undoes `decoy`."""
    _change(server, credentials, as_json, op="pardon", name=name)


@admin.command()
def admit(name: Name, credentials: Folder, server: Address = _LOCAL, as_json: Json = False) -> None:
    """Add a name to a job that lists its workers."""
    _change(server, credentials, as_json, op="admit", name=name)


@admin.command()
def decoy(name: Name, credentials: Folder, server: Address = _LOCAL, as_json: Json = False) -> None:
    """Make a name a decoy: any use of it raises an alarm, and never gets the model."""
    _change(server, credentials, as_json, op="decoy", name=name)


def _change(server: str, credentials: Path, as_json: bool, **fields: object) -> None:
    done = _request(server, credentials, _CHANGE_SECONDS, **fields)[0].need("done", str)
    print_result(as_json, {"done": done}, [printable(done)])


def _request(server: str, credentials: Path, timeout: float, **fields: object) -> Any:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's own log would repeat the error below.
    from gradward._server import Client, LinkError

    client = Client(server, credentials, "operator")
    try:
        return client.ask(timeout, **fields)
    except RefusedError as error:
        raise ConfigError(str(error)) if error.reason == "usage" else error from None
    except LinkError as error:
        raise client.tls_fault() or WorkerLostError(
            f"The server at {client.address} does not answer: {error}. Check --server, and that it runs."
        ) from None
    finally:
        client.close()


def _status_lines(found: Mapping[str, Any]) -> Iterator[str]:
    summary, workers = found["summary"], found["workers"]
    rows = "groups" if "groups" in found else "gradients"
    count = f" {found['received']} {rows} are in, and {found['quorum']} are needed."
    is_open = found["step"] < found["steps"]
    yield f"Step {found['step']:,} of {found['steps']:,}: {found['state']}.{count * is_open}"
    yield from filter(None, [found["trouble"]])
    yield (
        f"Mode {summary['mode']}, rule {summary['rule']}. Tolerance left: {summary['tolerance_left']} of "
        f"{summary['tolerance']} bad workers."
    )
    width = max((len(worker["name"]) for worker in workers), default=0)
    for worker in workers:
        last = "no step yet" if worker["last_step"] is None else f"last in step {worker['last_step']:,}"
        proof = worker["attestation"] and _attestation(worker["attestation"])
        kept = "not barred" if worker["state"] == "named" and not worker.get("barred", True) else None
        facts = "; ".join(filter(None, (kept, last, proof, worker["reason"])))
        yield f"  {worker['name']:{width}}  {worker['state']:7}  {facts}"
    if found.get("groups"):
        yield f"Masked groups: {'; '.join(map(', '.join, found['groups']))}."
    if found["decoys"]:
        yield f"Decoys: {', '.join(found['decoys'])}."


def _attestation(attested: Mapping[str, Any]) -> str:
    shown = f"attestation: {attested['kind']}"
    if gpus := attested.get("gpus"):  # An older server sends neither key.
        shown += f" with {plural(len(gpus), 'GPU')}"
    if unchecked := attested.get("unchecked"):
        shown += f" (not checked: {', '.join(unchecked)})"
    return shown
