"""Reads the trust files that an operator supplies: certificates, revocation lists and makers' documents."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.files import decoded
from gradward._base.text import printable
from gradward._server.attestation.certificates import Certificate, RevocationList, common_name
from gradward._server.attestation.confidential.encodings import der_blocks
from gradward._server.attestation.confidential.manifests import Manifest
from gradward._server.attestation.confidential.roots import maker_of
from gradward._server.identity import storage

LARGEST_FILE = 4 << 20
_CHAINS = ("pck_crl_issuer_chain", "tcb_info_issuer_chain", "qe_identity_issuer_chain")


class BadTrustFileError(ConfigError):
    """A trust file can be read, but what it holds cannot be used."""


@dataclass(frozen=True)
class IntelDocument:
    """Intel's signed TCB info for one model of platform, or its identity of a quoting enclave."""

    name: str  # Such as "TDX B0C06F000000" or "TD_QE".
    text: str
    signature: bytes
    start: datetime
    end: datetime

    @classmethod
    def read(cls, body: object, signature: object) -> "IntelDocument":
        # Intel signs JSON that has no white space, so a file that was indented since still verifies.
        text = body if isinstance(body, str) else json.dumps(body, separators=(",", ":"), ensure_ascii=False)
        fields = json.loads(text.encode())
        name = f"{fields['id']} {fields.get('fmspc', '')}".strip().upper()
        start, end = (
            datetime.fromisoformat(fields[key]).astimezone(UTC) for key in ("issueDate", "nextUpdate")
        )
        return cls(name, text, _bytes(signature), start, end)


@dataclass
class Collateral:
    """All that a set of trust files holds.

    Only `roots` are trusted: the self-signed CA certificates that a file gives as certificates. All the rest
    must verify under one of them. The chains inside Intel's collateral or NVIDIA's RIMs add no root.

    A file with a device's certificate has most likely come from that device. So a root in it that no maker
    has published counts only if there is no other.
    """

    roots: list[Certificate] = field(default_factory=list)
    certificates: list[Certificate] = field(default_factory=list)
    lists: list[RevocationList] = field(default_factory=list)
    documents: list[IntelDocument] = field(default_factory=list)
    manifests: list[Manifest] = field(default_factory=list)
    pck_chains: list[bytes] = field(default_factory=list)  # For quotes that carry none.
    _devices_roots: list[Certificate] = field(default_factory=list)

    @classmethod
    def read(cls, paths: Sequence[Path]) -> "Collateral":
        """Raises `BadTrustFileError`, or another `ConfigError` if a file or an extra is missing."""
        found = cls()
        for path in paths:
            data = storage.read(path, limit=LARGEST_FILE)
            try:
                problem = "" if found._add(data) else "holds no certificate, revocation list or collateral"
            except ConfigError:
                raise
            except json.JSONDecodeError as error:
                problem = f"is not valid JSON at line {error.lineno}, column {error.colno}"
            except (
                ValueError,
                TypeError,
                LookupError,
                AttributeError,
                OverflowError,
                RecursionError,
            ) as error:
                lacks = f": it lacks {printable(error)[:60]}" if isinstance(error, KeyError) else ""
                problem = f"is damaged or cut short{lacks}"
            if problem:
                raise BadTrustFileError(
                    f"{printable(path)} {problem}. Get it again from the maker. A trust file is PEM or DER, "
                    "Intel's collateral in JSON, or one of NVIDIA's RIMs."
                )
        found.roots = found.roots or found._devices_roots
        return found

    def roots_for(self, maker: str) -> list[Certificate]:
        """All but those that are known to be another maker's."""
        return [each for each in self.roots if maker_of(each) in (maker, None)]

    def first_to_expire(self) -> tuple[datetime, str] | None:
        """Of each list and document only the newest counts."""
        ends = [(each.end, f"the revocation list of '{common_name(each.issuer)}'") for each in self.lists]
        ends += [(each.end, f"Intel's collateral for {printable(each.name)[:40]}") for each in self.documents]
        newest = {what: end for end, what in sorted(ends)}
        return min(((end, what) for what, end in newest.items()), default=None)

    def _add(self, data: bytes) -> bool:
        text = decoded(data, "replace").lstrip()
        if (text.startswith(("{", "[")) and "\n-----BEGIN" not in text) or '"tcb_info"' in text:
            parsed = json.loads(text)
            entries = parsed if isinstance(parsed, list) else [parsed]
            return bool(entries) and all(map(self._add_json, entries))
        if text.startswith("<") and "SoftwareIdentity" in text:
            self.manifests.append(Manifest.read(data))
            return True
        blocks = der_blocks(data)
        self._add_der(blocks)
        return bool(blocks)

    def _add_der(self, blocks: list[bytes]) -> None:
        certificates = []
        for block in blocks:
            try:
                certificates.append(Certificate.read(block))
            except ValueError:
                self.lists.append(RevocationList.read(block))
        self.certificates += certificates
        of_a_device = any(each.depth is None for each in certificates)
        for each in certificates:
            if each.depth is not None and each.issued(each):
                (self._devices_roots if of_a_device and not maker_of(each) else self.roots).append(each)

    def _add_json(self, fields: Mapping[str, Any]) -> bool:
        if "tcb_info" in fields:  # All of one platform's collateral, as dcap-qvl saves it.
            for key in "tcb_info", "qe_identity":
                self.documents.append(IntelDocument.read(fields[key], fields[f"{key}_signature"]))
            for key in "root_ca_crl", "pck_crl":
                (block,) = der_blocks(_bytes(fields[key], text=True))
                self.lists.append(RevocationList.read(block))
            for key in _CHAINS:
                self.certificates += _issuer_chain(fields[key])
            if chain := fields.get("pck_certificate_chain"):
                self.pck_chains.append(chain.encode())
        elif body := fields.get("tcbInfo") or fields.get("enclaveIdentity"):  # As Intel's service answers.
            self.documents.append(IntelDocument.read(body, fields["signature"]))
        elif "rim" in fields:  # As NVIDIA's service answers.
            self.manifests.append(Manifest.read(base64.b64decode(fields["rim"])))
        else:
            return False
        return True


def _issuer_chain(text: str) -> list[Certificate]:
    """Checked by itself, or a damaged certificate would pass on the strength of its copy in another chain."""
    chain = [Certificate.read(each) for each in der_blocks(text.encode())]
    issuers = chain[1:] + chain[-1:] * (len(chain) > 1)  # A signer and the root, which may be left out.
    linked = all(each.well_formed and ca.issued(each) for each, ca in zip(chain, issuers, strict=False))
    if not (linked and 0 < len(chain) >= text.count("-----END")):
        raise ValueError("an issuer chain is broken")
    return chain


def _bytes(value: object, *, text: bool = False) -> bytes:
    """From a list of numbers or from hexadecimal. With `text`, a string is left for the caller to decode."""
    if isinstance(value, str):
        return value.encode() if text else bytes.fromhex(value)
    if not isinstance(value, list):
        raise TypeError("neither a list nor a string")
    return bytes(value)
