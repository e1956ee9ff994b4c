"""Reads NVIDIA's reference integrity manifests (RIMs): the signed measurements of a driver or a VBIOS."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass
from xml.etree import ElementTree

from cryptography import x509

from gradward._base.errors import ConfigError
from gradward._server.attestation.certificates import Certificate


@dataclass(frozen=True)
class Manifest:
    """A RIM that the first of `certificates` signed. Whether that one is NVIDIA's is still to be checked."""

    version: str
    values: Mapping[int, frozenset[bytes]]  # What each measurement may be, counted from 0.
    certificates: tuple[Certificate, ...]

    @classmethod
    def read(cls, data: bytes) -> "Manifest":
        """Raises `ValueError` or `LookupError`, or `ConfigError` without the extra."""
        try:
            from signxml.verifier import SignatureConfiguration, XMLVerifier
        except ImportError:
            raise ConfigError("NVIDIA's RIMs need an extra: pip install 'gradward[nvidia]'") from None
        try:
            texts = [
                each.text or "" for each in ElementTree.fromstring(data).iterfind(".//{*}X509Certificate")
            ]
            certificates = [Certificate.read(base64.b64decode(text)) for text in texts]
            certificates.sort(key=lambda each: each.depth is not None)
            # The dates are checked with the chain, when the manifest is used.
            expected = SignatureConfiguration(location="./", verification_time=certificates[0].start)
            signer = x509.load_der_x509_certificate(certificates[0].der)
            result = XMLVerifier().verify(data, x509_cert=signer, expect_config=expected)
            signed = ElementTree.fromstring((result[0] if isinstance(result, list) else result).signed_data)
        except Exception as error:  # signxml lets the errors of lxml and cryptography through.
            raise ValueError("its XML or its signature is not valid") from error
        values = {
            int(each.attrib["index"]): frozenset(
                bytes.fromhex(value) for key, value in each.attrib.items() if re.search(r"}Hash\d+$", key)
            )
            for each in signed.iterfind("{*}Payload/{*}Resource")
            if each.attrib["active"].lower() != "false"
        }
        if not values:
            raise ValueError("it has no measurements")
        return cls(
            signed.findall("{*}Meta")[0].attrib["colloquialVersion"].lower(), values, tuple(certificates)
        )
