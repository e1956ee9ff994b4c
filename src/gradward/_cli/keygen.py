"""`gradward keygen`."""

from pathlib import Path
from typing import Annotated

import typer

from gradward._base.text import printable
from gradward._cli.options import Json
from gradward._cli.output import print_json, print_lines


def keygen(
    key: Annotated[Path, typer.Argument(metavar="KEY", help="The private key's file. It must not exist.")],
    as_json: Json = False,
) -> None:
    """Make a signing key: KEY for whoever signs, and KEY.pub for whoever verifies."""
    from gradward._base.signing import fingerprint, write_pair

    public_file, public = write_pair(key)
    if as_json:
        print_json({"private": str(key), "public": str(public_file), "fingerprint": fingerprint(public)})
        return
    print_lines(
        [
            f"Private key: {printable(key)}  (keep it secret; for audit_key, or gradward data sign)",
            f"Public key:  {printable(public_file)}  (for gradward audit verify, or data verify)",
            f"Fingerprint: {fingerprint(public)}",
        ]
    )
