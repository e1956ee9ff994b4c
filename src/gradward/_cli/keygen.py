"""`gradward keygen`."""

from pathlib import Path
from typing import Annotated

import typer

from gradward._cli.output import print_json
from gradward._text import printable


def keygen(
    key: Annotated[Path, typer.Argument(metavar="KEY", help="The private key's file. It must not exist.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Make a signing key: KEY for whoever signs, and KEY.pub for whoever verifies."""
    from gradward._signing import fingerprint, write_pair

    public_file, public = write_pair(key)
    if as_json:
        print_json({"private": str(key), "public": str(public_file), "fingerprint": fingerprint(public)})
        return
    print(f"Private key: {printable(key)}  (keep it secret; for audit_key, or gradward data sign)")
    print(f"Public key:  {printable(public_file)}  (for gradward audit verify, or data verify)")
    print(f"Fingerprint: {fingerprint(public)}")
