"""Checks a device's certificate: its chain to a trusted root, its dates and its revocation."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from gradward._base.errors import RefusedError
from gradward._server.attestation.certificates import Certificate, RevocationList, common_name, path_to_root
from gradward._server.attestation.confidential.collateral import Collateral
from gradward._server.attestation.confidential.roots import maker_of
from gradward._server.identity.identity import format_utc

_CURVES = {"secp256r1": hashes.SHA256(), "secp384r1": hashes.SHA384()}


@dataclass(frozen=True)
class Chain:
    """A verified path from a device's certificate to a root."""

    maker: str
    certificates: tuple[Certificate, ...]
    lists: tuple[RevocationList | None, ...]  # For each but the root, the list that shows it is not revoked.

    @property
    def leaf(self) -> Certificate:
        return self.certificates[0]

    @property
    def root(self) -> str:
        return common_name(self.certificates[-1].subject)

    def unchecked(self, listed_from: int) -> tuple[str, ...]:
        """The maker publishes lists for the certificates from the position `listed_from` up."""
        lists = self.lists[min(listed_from, len(self.lists) - 1) :]
        return ("root",) * (maker_of(self.certificates[-1]) != self.maker) + ("revocation",) * (None in lists)


def has_signed(certificate: Certificate, curve: str, data: bytes, r: int, s: int) -> bool:
    """Whether (r, s) is an ECDSA signature of `data` by this certificate, which must not be a CA's."""
    key = certificate.public_key() if certificate.depth is None else None
    if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != curve:
        return False
    try:
        key.verify(utils.encode_dss_signature(r, s), data, ec.ECDSA(_CURVES[curve]))
    except InvalidSignature:
        return False
    return True


def verified_chain(
    maker: str,
    leaves: Sequence[Certificate],
    carried: Sequence[Certificate],
    collateral: Collateral,
    now: datetime,
) -> Chain:
    """For the first of `leaves` that passes, since a maker may certify one key many times.

    `carried` came with the evidence, and may fill in the chain but not end it. Nor may another maker's root.
    """
    roots = collateral.roots_for(maker)
    known = dict.fromkeys([*collateral.certificates, *carried])
    others = [each for each in known if each.depth is not None and each.issuer != each.subject]
    refusals = []
    for leaf in leaves:
        try:
            path = _path(maker, leaf, others, roots, now)
            lists = [_clearing_list(*pair, collateral, now) for pair in itertools.pairwise(path)]
            return Chain(maker, path, tuple(lists))
        except RefusedError as error:
            refusals.append(error)
    raise refusals[0]


def stale(what: str, start: datetime, end: datetime, now: datetime) -> RefusedError:
    return RefusedError(
        f"{what} holds from {format_utc(start)} to {format_utc(end)}, and not at {format_utc(now)}. Replace "
        "it with the maker's current one, or inspect old evidence with --at.",
        "stale-collateral",
    )


def _path(
    maker: str, leaf: Certificate, others: Sequence[Certificate], roots: Sequence[Certificate], now: datetime
) -> tuple[Certificate, ...]:
    def current(some: Sequence[Certificate]) -> list[Certificate]:
        return [each for each in some if each.start <= now <= each.end]

    others, roots = ([each for each in some if each.well_formed] for some in (others, roots))
    if leaf.well_formed and current([leaf]) and (path := path_to_root(leaf, current(others), current(roots))):
        return path
    if not leaf.well_formed or not (path := path_to_root(leaf, others, roots)):
        names = (
            ", ".join(sorted({f"'{common_name(root.subject)}'" for root in roots})[:4]) or "they have none"
        )
        raise RefusedError(
            f"The certificate '{common_name(leaf.subject)}', issued by '{common_name(leaf.issuer)}', has no "
            f"valid chain to a root for {maker} in the trust files ({names}). If you trust its maker, add "
            "that product's root and intermediate certificates, in a file without a device's certificate.",
            "untrusted-root",
        )
    old = next(each for each in path if not current([each]))
    raise RefusedError(
        f"The certificate '{common_name(old.subject)}' is valid from {format_utc(old.start)} to "
        f"{format_utc(old.end)}, and not at {format_utc(now)}. Check the clock, or get a current one.",
        "expired",
    )


def _clearing_list(
    certificate: Certificate, issuer: Certificate, collateral: Collateral, now: datetime
) -> RevocationList | None:
    """The issuer's current list, which must not hold the certificate. None if no list was supplied."""
    what = f"The revocation list of '{common_name(issuer.subject)}'"
    if not (named := [each for each in collateral.lists if each.issuer == issuer.subject]):
        return None
    if not (lists := [each for each in named if each.well_formed and issuer.issued(each)]):
        raise RefusedError(f"{what} is not signed by that CA. Get it again from the maker.", "bad-collateral")
    if any(certificate.serial in each.serials for each in lists):
        raise RefusedError(
            f"The maker has revoked the certificate '{common_name(certificate.subject)}' (serial "
            f"{certificate.serial:x}). Do not use that machine until the maker has certified it again.",
            "revoked",
        )
    best = max(lists, key=lambda each: (now <= each.end, each.start <= now, each.start))
    if now > best.end:
        raise stale(what, best.start, best.end, now)
    return best
