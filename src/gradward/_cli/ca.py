"""`gradward ca`: issue, renew and revoke the certificates of a server, its workers and its operators."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from gradward._base.errors import ConfigError
from gradward._base.options import parse_duration
from gradward._base.text import plural, printable
from gradward._cli.groups import Group
from gradward._cli.options import Json, argument, check_out, option
from gradward._cli.output import aligned, print_result

if TYPE_CHECKING:
    from gradward._server import Authority, Identity

ca = Group("ca", "Issue and revoke the server mode's certificates.")

_DEFAULT_FOLDER = Path("ca")
Ca = Annotated[Path, option("FOLDER", "The CA's folder.", "--ca")]
Name = Annotated[str, argument("NAME", "The holder's name, as logs and verdicts show it.")]
Role = Annotated[str, option("ROLE", "server, worker or operator.", "--role")]
Hosts = Annotated[
    list[str] | None,
    option("HOST", "A server's DNS name or IP address, besides loopback. Repeat it.", "--host"),
]
Valid = Annotated[str, option("TIME", "How long it lasts, as in 12h or 30d.", "--valid")]
Out = Annotated[Path | None, option("FOLDER", "Where to write. Default: ./NAME.", "--out")]


@ca.command()
def init(
    folder: Ca = _DEFAULT_FOLDER,
    certificate: Annotated[
        Path | None, option("FILE", "An existing CA's certificate, and those above it.")
    ] = None,
    key: Annotated[Path | None, option("FILE", "That CA's private key.")] = None,
    hsm_module: Annotated[
        str | None, option("FILE", "Keep the key in an HSM, through this PKCS#11 library.")
    ] = None,
    hsm_token: Annotated[str | None, option("LABEL", "The HSM's token.")] = None,
    hsm_key: Annotated[str | None, option("LABEL", "The key in that token. Default: gradward-ca.")] = None,
    as_json: Json = False,
) -> None:
    """Make a CA, or sign with an existing one from now on. A CA that is already in the folder is kept.

    An HSM's PIN is read from GRADWARD_HSM_PIN and a key's passphrase from GRADWARD_CA_PASSPHRASE, or from the
    file named by that variable with _FILE appended.
    """
    from gradward._server import Authority, Token, certificate_fingerprint, format_utc

    token = None
    if (hsm_module, hsm_token, hsm_key) != (None, None, None):
        # A bare name is for the loader to find. A path must still hold in the server's working directory.
        module = os.path.abspath(hsm_module) if hsm_module and os.sep in hsm_module else hsm_module
        token = Token(module or "", hsm_token or "", hsm_key or Token.key)
    authority = Authority.init(folder, certificate=certificate, key=key, hsm=token)
    own, held = authority.issuer.certificate, authority.issuer.token
    document = {
        "folder": str(authority.folder),
        "created": authority.created,
        "subject": own.subject.rfc4514_string(),
        "fingerprint": certificate_fingerprint(own),
        "not_after": own.not_valid_after_utc.isoformat(),
        "hsm": held is not None,
    }
    where = printable(authority.folder)
    lines = [
        f"Made a CA in {where}." if authority.created else f"There is a CA in {where} already. It is kept.",
        f"Subject:     {printable(own.subject.rfc4514_string())}",
        f"Fingerprint: {certificate_fingerprint(own)}",
        f"Valid until: {format_utc(own.not_valid_after_utc)}",
        f"{held} stays there." if held else "Keep the folder secret: its key can admit anyone.",
    ]
    print_result(as_json, document, lines)


@ca.command()
def issue(
    name: Name,
    role: Role,
    host: Hosts = None,
    valid: Valid = "7d",
    out: Out = None,
    folder: Ca = _DEFAULT_FOLDER,
    as_json: Json = False,
) -> None:
    """Write a credentials folder with a new key, to copy to the machine that will use it."""
    from gradward._server import Authority

    authority, lifetime = Authority.open(folder), parse_duration(valid)
    made = authority.issue(name, role, out or name, hosts=host or (), lifetime=lifetime)
    notes = ["Copy the whole folder to its machine, privately: key.pem is secret."]
    _print_certificate(
        "Issued", made.identity, made.folder, [*notes, *_duplicate_note(authority, name)], as_json
    )


@ca.command()
def request(
    out: Annotated[Path, argument("FOLDER", "The credentials folder to start.")],
    as_json: Json = False,
) -> None:
    """On a worker: make a key that stays there, and a request for the operator to sign."""
    from gradward._server import REQUEST, make_request

    key_id, file = make_request(out), out.absolute() / REQUEST
    document = {"request": str(file), "key_id": key_id}
    lines = [
        f"Send {printable(file)} to the operator, for `gradward ca sign`. It holds no secret.",
        f"Key id: {key_id}",
    ]
    print_result(as_json, document, lines)


@ca.command()
def sign(
    file: Annotated[Path, argument("REQUEST", "The request.pem that a worker sent.")],
    name: Name,
    role: Role,
    host: Hosts = None,
    valid: Valid = "7d",
    out: Out = None,
    folder: Ca = _DEFAULT_FOLDER,
    as_json: Json = False,
) -> None:
    """Certify the key in a request. The name and the role are those given here, whatever it asks for."""
    from gradward._server import Authority, Identity, check_destination, key_id, key_of_request, read_request

    authority, lifetime, out = Authority.open(folder), parse_duration(valid), (out or Path(name)).absolute()
    asked = read_request(file)
    check_destination(out, key_id(key_of_request(asked)))
    check_out(out)
    chain = authority.sign(asked, name, role, hosts=host or (), lifetime=lifetime)
    authority.deliver(chain, out)
    notes = [
        "If the key id is the one that the worker saw, copy these files into its folder, beside key.pem."
    ]
    _print_certificate(
        "Signed", Identity.of(chain), out, [*notes, *_duplicate_note(authority, name)], as_json
    )


@ca.command()
def renew(
    which: Annotated[str, argument("WHICH", "A credentials folder, a certificate's file, or a name.")],
    valid: Annotated[str | None, option("TIME", "How long it lasts. Default: as long as before.")] = None,
    out: Annotated[Path | None, option("FOLDER", "Where to write. Default: in place, or ./NAME.")] = None,
    folder: Ca = _DEFAULT_FOLDER,
    as_json: Json = False,
) -> None:
    """Certify the same key again, even after expiry. The key need not be here."""
    from gradward._server import Authority, Identity, check_destination, locate_certificate

    authority, lifetime = Authority.open(folder), None if valid is None else parse_duration(valid)
    certificate, home = locate_certificate(which, authority.list)
    old = Identity.of(certificate)
    out = (out or home or Path(old.name)).absolute()
    check_destination(out, old.key_id)
    check_out(out)
    chain = authority.renew(certificate, lifetime=lifetime)
    authority.deliver(chain, out)
    notes = ["If its key is elsewhere, copy these files into that folder. A running job picks them up."]
    _print_certificate("Renewed", Identity.of(chain), out, notes, as_json)


@ca.command()
def revoke(
    name: Name,
    serial: Annotated[str | None, option("HEX", "Revoke only the key that has this certificate.")] = None,
    folder: Ca = _DEFAULT_FOLDER,
    as_json: Json = False,
) -> None:
    """Revoke a name's certificates, with all their renewals. This cannot be undone."""
    from gradward._server import Authority

    try:
        number = None if serial is None else int(serial.replace(":", ""), 16)
    except ValueError:
        raise ConfigError("--serial takes hex digits, as `gradward ca list` shows them.") from None
    authority = Authority.open(folder)
    revoked = [_document(each.identity) for each in authority.revoke(name, serial=number)]
    crl = printable(authority.crl_path)
    if all(each["role"] == "server" for each in revoked):
        effect = [f"Copy {crl} into every worker's and operator's folder. Until then they still trust it."]
    else:
        effect = [
            f"A server that reads {crl} refuses it from the next request.",
            "A server that reads a copy does not, until you replace that copy.",
        ]
    lines = [f"Revoked {name}: {plural(len(revoked), 'key')}, with every renewal.", *effect]
    print_result(as_json, {"revoked": revoked, "crl": str(authority.crl_path)}, lines)


@ca.command("list")
def list_(folder: Ca = _DEFAULT_FOLDER, as_json: Json = False) -> None:
    """Show each key that has been certified, with its newest certificate."""
    from gradward._server import Authority, format_utc

    entries = Authority.open(folder).list()
    rows = [_document(e.identity) | {"status": e.status(), "renewals": e.renewals} for e in entries]
    table = [("NAME", "ROLE", "STATUS", "VALID UNTIL", "RENEWALS", "SERIAL")]
    for entry in entries:
        who, until = entry.identity, format_utc(entry.identity.not_after)
        table.append((who.name, str(who.role), entry.status(), until, str(entry.renewals), f"{who.serial:x}"))
    lines = aligned(table) if entries else ["This CA has issued nothing yet."]
    print_result(as_json, {"certificates": rows}, lines)


def _duplicate_note(authority: "Authority", name: str) -> Iterator[str]:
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


def _print_certificate(done: str, who: "Identity", out: Path, notes: Sequence[str], as_json: bool) -> None:
    from gradward._server import format_utc

    document = _document(who) | {"folder": str(out), "notes": list(notes)}
    lines = [
        f"{done} the {who.role} {who.name}, in {printable(out)}.",
        f"Valid until: {format_utc(who.not_after)}",
    ]
    if who.hosts:
        lines.append(f"Hosts:       {', '.join(who.hosts)}")
    print_result(as_json, document, [*lines, f"Key id:      {who.key_id}", *notes])
