"""`gradward wireguard`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradward._base.text import plural, printable
from gradward._cli.options import Json
from gradward._cli.output import print_json, print_lines

if TYPE_CHECKING:
    from gradward._deploy.wireguard import Mesh


def wireguard(
    hosts: Annotated[
        Path,
        typer.Argument(metavar="HOSTS", help="A file with one host a line: [NAME] ADDRESS [PUBLIC_KEY]."),
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where the keys are kept.")] = Path("wireguard"),
    subnet: Annotated[
        str | None,
        typer.Option(metavar="CIDR", help="The tunnel's addresses. Default: as before, or 10.74.20.0/22."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write each host's WireGuard set-up, to encrypt and authenticate a collective job's traffic.

    Run it again when the list changes: the hosts that stay keep their keys and addresses.
    """
    from gradward._deploy.wireguard import read_hosts, write_mesh

    mesh = write_mesh(read_hosts(hosts), out, subnet)
    if not as_json:
        print_lines(map(printable, _lines(mesh, out)))
        return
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
    print_json({"folder": str(out), "subnet": str(mesh.subnet), "hosts": rows, **changes})


def _lines(mesh: "Mesh", out: Path) -> Iterator[str]:
    yield f"Wrote the set-up of {plural(len(mesh.peers), 'host')} in {out}."
    table = [("HOST", "REACHED AT", "IN THE TUNNEL", "KEY")]
    for peer in mesh.peers:
        host = peer.host
        key = "its own" if host.public_key else "new" if host.name in mesh.new_keys else "kept"
        table.append((host.name, host.endpoint, str(peer.address), key))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    yield "Copy the files of each folder to that host's /etc/wireguard, privately."
    yield "gradward.key and gradward.conf are secret. To keep no key here, delete it and run this again."
    yield "There, run `wg-quick up gradward`, and source gradward.env before torchrun."
    for path in mesh.copies:
        yield f"A file that may have been edited was replaced. Its copy is {path}"
    for name, public in mesh.retired.items():
        yield f"The old key of {name} is let in until every host has its new files, or has run:"
        yield f"  wg set gradward peer {public} remove"
