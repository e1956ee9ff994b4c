"""`gradward check` and `gradward wireguard`: find where a job is exposed, and encrypt its traffic."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradward._base.errors import ConfigError
from gradward._base.text import plural, printable
from gradward._cli.options import Json, Keys, argument, option
from gradward._cli.output import aligned, print_result

if TYPE_CHECKING:
    from gradward._deploy import Mesh


def check(
    path: Annotated[Path, argument("PATH", "A training script, or a project's folder.")],
    workers: Annotated[
        int | None, option("N", "The job's size. By default, that of its largest launch.", min=1)
    ] = None,
    manifest: Annotated[Path | None, option("M", "A manifest of PATH, from `gradward data sign`.")] = None,
    key: Keys = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Do not send the pinned requirements to pip-audit's service.")
    ] = False,
    fail_on: Annotated[str, option("SEVERITY", "The least that fails: high, medium or low.")] = "medium",
    as_json: Json = False,
    sarif: Annotated[bool, typer.Option("--sarif", help="Print the result as SARIF 2.1.0.")] = False,
) -> None:
    """Say where a job is exposed: its code, channels, topology, dependencies and containers.

    Nothing in PATH is run. Exits with 1 if a finding is of the severity that fails or worse, or if a file
    could not be read or the vulnerabilities could not be looked up.
    """
    from gradward._deploy import as_sarif, run_checks

    if as_json and sarif:
        raise ConfigError("Standard output holds one document. Give --json or --sarif, not both.")
    report = run_checks(path, fail_on, manifest, key or (), workers, offline=offline)
    document = as_sarif(report) if sarif else report
    print_result(as_json or sarif, document, [str(report).lstrip("\n")], ok=report["ok"])


def wireguard(
    hosts: Annotated[Path, argument("HOSTS", "A file with one host a line: [NAME] ADDRESS [PUBLIC_KEY].")],
    out: Annotated[Path, option("FOLDER", "Where the keys are kept.")] = Path("wireguard"),
    subnet: Annotated[
        str | None, option("CIDR", "The tunnel's addresses. Default: as before, or 10.74.20.0/22.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write each host's WireGuard set-up, to encrypt and authenticate a collective job's traffic.

    Run it again when the list changes: the hosts that stay keep their keys and addresses.
    """
    from gradward._deploy import read_hosts, write_mesh

    mesh = write_mesh(read_hosts(hosts), out, subnet)
    rows = [
        {
            "name": peer.host.name,
            "endpoint": peer.host.endpoint,
            "address": str(peer.address),
            "public_key": peer.public_key,
            "new_key": peer.host.name in mesh.new_keys,
        }
        for peer in mesh.peers
    ]
    retired = [{"name": name, "public_key": public} for name, public in mesh.retired.items()]
    changes = {"retired": retired, "copies": [str(path) for path in mesh.copies]}
    document = {"folder": str(out), "subnet": str(mesh.subnet), "hosts": rows, **changes}
    print_result(as_json, document, map(printable, _mesh_lines(mesh, out)))


def _mesh_lines(mesh: "Mesh", out: Path) -> Iterator[str]:
    yield f"Wrote the set-up of {plural(len(mesh.peers), 'host')} in {out}."
    table = [("HOST", "REACHED AT", "IN THE TUNNEL", "KEY")]
    for peer in mesh.peers:
        host = peer.host
        key = "its own" if host.public_key else "new" if host.name in mesh.new_keys else "kept"
        table.append((host.name, host.endpoint, str(peer.address), key))
    yield from aligned(table)
    yield "Copy the files of each folder to that host's /etc/wireguard, privately."
    yield "gradward.key and gradward.conf are secret. To keep no key here, delete it and run this again."
    yield "There, run `wg-quick up gradward`, and source gradward.env before torchrun."
    for path in mesh.copies:
        yield f"A file that may have been edited was replaced. Its copy is {path}"
    for name, public in mesh.retired.items():
        yield f"The old key of {name} is let in until every host has its new files, or has run:"
        yield f"  wg set gradward peer {public} remove"
