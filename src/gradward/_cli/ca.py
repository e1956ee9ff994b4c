"""`gradward ca`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gradward._base.errors import ConfigError
from gradward._base.text import plural, printable
from gradward._cli.groups import Group
from gradward._cli.options import Json, check_out
from gradward._cli.output import print_json, print_lines

if TYPE_CHECKING:
    from gradward._server.identity import Authority, Identity

ca = Group("ca", "Issue and revoke the server mode's certificates.")

_HERE = Path("ca")
Ca = Annotated[Path, typer.Option("--ca", metavar="FOLDER", help="The CA's folder.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The holder's name, as logs and verdicts show it.")]
Role = Annotated[str, typer.Option("--role", metavar="ROLE", help="server, worker or operator.")]
Hosts = Annotated[
    list[str] | None,
    typer.Option(
        "--host", metavar="HOST", help="A server's DNS name or IP address, besides loopback. Repeat it."
    ),
]
Valid = Annotated[str, typer.Option("--valid", metavar="TIME", help="How long it lasts, as in 12h or 30d.")]
Out = Annotated[Path | None, typer.Option("--out", metavar="FOLDER", help="Where to write. Default: ./NAME.")]


@ca.command()
def init(
    folder: Ca = _HERE,
    certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An existing CA's certificate, and those above it.")
    ] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="That CA's private key.")] = None,
    hsm_module: Annotated[
        str | None, typer.Option(metavar="FILE", help="Keep the key in an HSM, through this PKCS#11 library.")
    ] = None,
    hsm_token: Annotated[str | None, typer.Option(metavar="LABEL", help="The HSM's token.")] = None,
    hsm_key: Annotated[
        str | None, typer.Option(metavar="LABEL", help="The key in that token. Default: gradward-ca.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a CA, or sign with an existing one from now on. A CA that is already in the folder is kept.

    An HSM's PIN is read from GRADWARD_HSM_PIN and a key's passphrase from GRADWARD_CA_PASSPHRASE, or from the
    file named by that variable with _FILE appended.
    """
    from gradward._server.identity import Authority, Token
    from gradward._server.identity.identity import certificate_fingerprint, format_utc

    token = None
    if (hsm_module, hsm_token, hsm_key) != (None, None, None):
        # A bare name is for the loader to find. A path must still hold in the server's working directory.
        module = os.path.abspath(hsm_module) if hsm_module and os.sep in hsm_module else hsm_module
        token = Token(module or "", hsm_token or "", hsm_key or Token.key)
    authority = Authority.init(folder, certificate=certificate, key=key, hsm=token)
    own, held = authority.issuer.certificate, authority.issuer.token
    if as_json:
        print_json(
            {
                "folder": str(authority.folder),
                "created": authority.created,
                "subject": own.subject.rfc4514_string(),
                "fingerprint": certificate_fingerprint(own),
                "not_after": own.not_valid_after_utc.isoformat(),
                "hsm": held is not None,
            }
        )
        return
    where = printable(authority.folder)
    print_lines(
        [
            f"Made a CA in {where}."
            if authority.created
            else f"There is a CA in {where} already. It is kept.",
            f"Subject:     {printable(own.subject.rfc4514_string())}",
            f"Fingerprint: {certificate_fingerprint(own)}",
            f"Valid until: {format_utc(own.not_valid_after_utc)}",
            f"{held} stays there." if held else "Keep the folder secret: its key can admit anyone.",
        ]
    )


@ca.command()
def issue(
    name: Name,
    role: Role,
    host: Hosts = None,
    valid: Valid = "7d",
    out: Out = None,
    folder: Ca = _HERE,
    as_json: Json = False,
) -> None:
    """Write a credentials folder with a new key, to copy to the machine that will use it."""
    from gradward._base.options import parse_duration
    from gradward._server.identity import Authority

    authority, lifetime = Authority.open(folder), parse_duration(valid)
    made = authority.issue(name, role, out or name, hosts=host or (), lifetime=lifetime)
    notes = ["Copy the whole folder to its machine, privately: key.pem is secret."]
    _tell("Issued", made.identity, made.folder, [*notes, *_shared(authority, name)], as_json)


@ca.command()
def request(
    out: Annotated[Path, typer.Argument(metavar="FOLDER", help="The credentials folder to start.")],
    as_json: Json = False,
) -> None:
    """On a worker: make a key that stays there, and a request for the operator to sign."""
    from gradward._server.identity.enrollment import REQUEST, make_request

    key_id, file = make_request(out), out.absolute() / REQUEST
    if as_json:
        print_json({"request": str(file), "key_id": key_id})
        return
    print_lines(
        [
            f"Send {printable(file)} to the operator, for `gradward ca sign`. It holds no secret.",
            f"Key id: {key_id}",
        ]
    )


@ca.command()
def sign(
    file: Annotated[Path, typer.Argument(metavar="REQUEST", help="The request.pem that a worker sent.")],
    name: Name,
    role: Role,
    host: Hosts = None,
    valid: Valid = "7d",
    out: Out = None,
    folder: Ca = _HERE,
    as_json: Json = False,
) -> None:
    """Certify the key in a request. The name and the role are those given here, whatever it asks for."""
    from gradward._base.options import parse_duration
    from gradward._server.identity import Authority, Identity
    from gradward._server.identity.enrollment import check_destination, key_of_request, read_request
    from gradward._server.identity.identity import key_id

    authority, lifetime, out = Authority.open(folder), parse_duration(valid), (out or Path(name)).absolute()
    asked = read_request(file)
    check_destination(out, key_id(key_of_request(asked)))
    check_out(out)
    chain = authority.sign(asked, name, role, hosts=host or (), lifetime=lifetime)
    authority.deliver(chain, out)
    notes = [
        "If the key id is the one that the worker saw, copy these files into its folder, beside key.pem."
    ]
    _tell("Signed", Identity.of(chain), out, [*notes, *_shared(authority, name)], as_json)


@ca.command()
def renew(
    which: Annotated[
        str, typer.Argument(metavar="WHICH", help="A credentials folder, a certificate's file, or a name.")
    ],
    valid: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long it lasts. Default: as long as before.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where to write. Default: in place, or ./NAME.")
    ] = None,
    folder: Ca = _HERE,
    as_json: Json = False,
) -> None:
    """Certify the same key again, even after expiry. The key need not be here."""
    from gradward._base.options import parse_duration
    from gradward._server.identity import Authority, Identity
    from gradward._server.identity.enrollment import check_destination, locate_certificate

    authority, lifetime = Authority.open(folder), None if valid is None else parse_duration(valid)
    certificate, home = locate_certificate(which, authority.list)
    old = Identity.of(certificate)
    out = (out or home or Path(old.name)).absolute()
    check_destination(out, old.key_id)
    check_out(out)
    chain = authority.renew(certificate, lifetime=lifetime)
    authority.deliver(chain, out)
    notes = ["If its key is elsewhere, copy these files into that folder. A running job picks them up."]
    _tell("Renewed", Identity.of(chain), out, notes, as_json)


@ca.command()
def revoke(
    name: Name,
    serial: Annotated[
        str | None, typer.Option(metavar="HEX", help="Revoke only the key that has this certificate.")
    ] = None,
    folder: Ca = _HERE,
    as_json: Json = False,
) -> None:
    """Revoke a name's certificates, with all their renewals. This cannot be undone."""
    from gradward._server.identity import Authority

    try:
        number = None if serial is None else int(serial.replace(":", ""), 16)
    except ValueError:
        raise ConfigError("--serial takes hex digits, as `gradward ca list` shows them.") from None
    authority = Authority.open(folder)
    revoked = [_document(each.identity) for each in authority.revoke(name, serial=number)]
    if as_json:
        print_json({"revoked": revoked, "crl": str(authority.crl_path)})
        return
    crl = printable(authority.crl_path)
    if all(each["role"] == "server" for each in revoked):
        effect = [f"Copy {crl} into every worker's and operator's folder. Until then they still trust it."]
    else:
        effect = [
            f"A server that reads {crl} refuses it from the next request.",
            "A server that reads a copy does not, until you replace that copy.",
        ]
    print_lines([f"Revoked {name}: {plural(len(revoked), 'key')}, with every renewal.", *effect])


@ca.command("list")
def list_(folder: Ca = _HERE, as_json: Json = False) -> None:
    """Show each key that has been certified, with its newest certificate."""
    from gradward._server.identity import Authority
    from gradward._server.identity.identity import format_utc

    entries = Authority.open(folder).list()
    if as_json:
        rows = [_document(e.identity) | {"status": e.status(), "renewals": e.renewals} for e in entries]
        print_json({"certificates": rows})
        return
    table = [("NAME", "ROLE", "STATUS", "VALID UNTIL", "RENEWALS", "SERIAL")]
    for entry in entries:
        who = entry.identity
        table.append(
            (
                who.name,
                str(who.role),
                entry.status(),
                format_utc(who.not_after),
                str(entry.renewals),
                f"{who.serial:x}",
            )
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    print_lines(lines if entries else ["This CA has issued nothing yet."])


def _shared(authority: "Authority", name: str) -> Iterator[str]:
    if (live := sum(not each.revoked for each in authority.list(name))) > 1:
        yield (
            f"{name} now has {live} keys, which count as one holder. Give each machine its own name, or "
            "retire a key with `gradward ca revoke NAME --serial HEX`."
        )


def _document(who: "Identity") -> dict[str, Any]:
    return {
        "name": who.name,
        "role": who.role,
        "serial": f"{who.serial:x}",
        "key_id": who.key_id,
        "hosts": list(who.hosts),
        "not_before": who.not_before.isoformat(),
        "not_after": who.not_after.isoformat(),
    }


def _tell(done: str, who: "Identity", out: Path, notes: Sequence[str], as_json: bool) -> None:
    from gradward._server.identity.identity import format_utc

    if as_json:
        print_json(_document(who) | {"folder": str(out), "notes": list(notes)})
        return
    lines = [
        f"{done} the {who.role} {who.name}, in {printable(out)}.",
        f"Valid until: {format_utc(who.not_after)}",
    ]
    if who.hosts:
        lines.append(f"Hosts:       {', '.join(who.hosts)}")
    print_lines([*lines, f"Key id:      {who.key_id}", *notes])
