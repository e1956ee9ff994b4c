"""`gradward admin`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from gradward._base.errors import ConfigError, RefusedError, WorkerLostError
from gradward._base.text import printable
from gradward._cli.groups import Group
from gradward._cli.options import Json
from gradward._cli.output import print_json, print_lines

admin = Group("admin", "Look at a running server, and bar or pardon its workers.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The name in the certificate.")]
Server = Annotated[str, typer.Option(metavar="HOST:PORT", envvar="GRADWARD_SERVER", help="The server.")]
Folder = Annotated[
    Path, typer.Option(metavar="FOLDER", envvar="GRADWARD_CREDENTIALS", help="An operator's credentials.")
]
_LOCAL = "localhost"
_STATUS_SECONDS, _ORDER_SECONDS = 30.0, 600.0  # An order waits for the step, or the checkpoint, in progress.


@admin.command()
def status(credentials: Folder, server: Server = _LOCAL, as_json: Json = False) -> None:
    """Show the step, the quorum and each worker's standing."""
    from gradward._server.protocol.wire import Header

    body = _ask(server, credentials, _STATUS_SECONDS, op="status")[1]
    found = Header(body, len(body)).fields
    if as_json:
        print_json(found)
    else:
        print_lines(map(printable, _status_lines(found)))


@admin.command()
def evict(
    name: Name,
    credentials: Folder,
    server: Server = _LOCAL,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="For the audit log. The worker is not told.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Bar a worker from this job, whatever certificate it has under that name."""
    _order(server, credentials, as_json, op="evict", name=name, reason=reason)


@admin.command()
def pardon(name: Name, credentials: Folder, server: Server = _LOCAL, as_json: Json = False) -> None:
    """Let a named or evicted worker back in, with a clean record. It also undoes `decoy`."""
    _order(server, credentials, as_json, op="pardon", name=name)


@admin.command()
def admit(name: Name, credentials: Folder, server: Server = _LOCAL, as_json: Json = False) -> None:
    """Add a name to a job that lists its workers."""
    _order(server, credentials, as_json, op="admit", name=name)


@admin.command()
def decoy(name: Name, credentials: Folder, server: Server = _LOCAL, as_json: Json = False) -> None:
    """Make a name a decoy: any use of it raises an alarm, and never gets the model."""
    _order(server, credentials, as_json, op="decoy", name=name)


def _order(server: str, credentials: Path, as_json: bool, **fields: object) -> None:
    done = _ask(server, credentials, _ORDER_SECONDS, **fields)[0].need("done", str)
    if as_json:
        print_json({"done": done})
    else:
        print_lines([printable(done)])


def _ask(server: str, credentials: Path, timeout: float, **fields: object) -> Any:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its own account of a failure only gets in the way.
    from gradward._server.worker.client import Client, LinkError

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
        proof = worker["attestation"] and f"attestation: {worker['attestation']['kind']}"
        kept = "not barred" if worker["state"] == "named" and not worker.get("barred", True) else None
        facts = "; ".join(filter(None, (kept, last, proof, worker["reason"])))
        yield f"  {worker['name']:{width}}  {worker['state']:7}  {facts}"
    if found.get("groups"):
        yield f"Masked groups: {'; '.join(map(', '.join, found['groups']))}."
    if found["decoys"]:
        yield f"Decoys: {', '.join(found['decoys'])}."
