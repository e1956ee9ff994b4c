"""Undoes the text encodings in which tools and people save evidence and certificates."""

import base64
import contextlib
import re
from collections.abc import Iterable
from urllib.parse import unquote

from asn1crypto import parser

from gradward._base.files import decoded
from gradward._server.attestation.certificates import LARGEST_CERTIFICATE, Certificate
from gradward._server.attestation.confidential.claims import unreadable
from gradward._server.identity.certificates import pem_blocks

_MOST_CARRIED = 12


def as_binary(data: bytes) -> bytes:
    """What hexadecimal or base64 text stands for. Anything else is returned as it is."""
    text = "".join(decoded(data, "replace").split()).strip("\"'")
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"(0[xX])?[0-9a-fA-F:]+", text):
            return bytes.fromhex(re.sub(r"^0[xX]|:", "", text))
        if re.fullmatch(r"[\w+/-]+={0,2}", text, re.ASCII):
            return base64.urlsafe_b64decode(text + "==")
    return data


def der_blocks(data: bytes) -> list[bytes]:
    """The certificates and revocation lists in PEM or DER, or none. Raises `ValueError` if one is damaged."""
    if b"-----BEGIN%20" in data:  # Intel sends its chains like this, in HTTP headers.
        data = unquote(decoded(data, "replace")).encode()
    if (certificates := pem_blocks(data, "CERTIFICATE")) is not None:
        blocks = certificates + (pem_blocks(data, "CRL") or [])
        return [base64.b64decode(b"".join(each.splitlines()[1:-1]), validate=True) for each in blocks]
    data, found, at = as_binary(data), [], 0
    while data[at : at + 1] == b"\x30" and data[at + 1 : at + 2] > b"\x80":
        found.append(data[at : at + parser.peek(data[at:])])
        at += len(found[-1])
    if found and data[at:].strip(b"\0\r\n "):
        raise ValueError("something else follows")
    return found


def carried_certificates(blobs: Iterable[bytes]) -> list[Certificate]:
    """The certificates that come with evidence. Hosts add other things too, which are left out."""
    blocks: list[bytes] = []
    for blob in blobs:
        with contextlib.suppress(ValueError):
            blocks += (each for each in der_blocks(blob) if len(each) <= LARGEST_CERTIFICATE)
        if len(blocks) > _MOST_CARRIED:
            raise unreadable("one machine's", f"it comes with over {_MOST_CARRIED} certificates")
    found = []
    for block in blocks:
        with contextlib.suppress(ValueError):
            found.append(Certificate.read(block))
    return found


def as_pem(certificates: Iterable[Certificate]) -> str:
    return "".join(
        f"-----BEGIN CERTIFICATE-----\n{base64.encodebytes(each.der).decode()}-----END CERTIFICATE-----\n"
        for each in certificates
    )
