"""Which certificate signed which.

Peers are verified by TLS, not here. This finds who may sign a revocation list, and catches files that do not
belong together before they are stored.
"""

from collections.abc import Sequence

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from gradward._server.identity.encoding import MALFORMED, extension


def is_ca(certificate: x509.Certificate) -> bool:
    constraints = extension(certificate, x509.BasicConstraints)
    if constraints is None:  # Roots from before version 3 have no extensions.
        return certificate.version is x509.Version.v1 and certificate.subject == certificate.issuer
    return constraints.ca


def issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (InvalidSignature, *MALFORMED):
        return False
    return is_ca(issuer)


def path(
    leaf: x509.Certificate, others: Sequence[x509.Certificate], roots: Sequence[x509.Certificate]
) -> list[x509.Certificate] | None:
    """The leaf, its issuer and so on, ending with one of `roots`; None if they do not lead there."""
    found, unused = [leaf], [*roots, *others]
    while found[-1] not in roots:
        issuer = next((each for each in unused if each not in found and issued_by(found[-1], each)), None)
        if issuer is None:
            return None
        found.append(issuer)
    return found
