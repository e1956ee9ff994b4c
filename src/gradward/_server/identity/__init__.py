"""Mutual TLS identities: certificates, the CA that issues them, and the revocation check on each request.

Nothing here imports torch or grpc.
"""

from gradward._server.identity.authority import Authority
from gradward._server.identity.credentials import Credentials
from gradward._server.identity.diagnosis import diagnose
from gradward._server.identity.hsm import Token
from gradward._server.identity.identity import ROLES, Identity, Role
from gradward._server.identity.profile import DEFAULT_LIFETIME
from gradward._server.identity.trust import ServerCheck, Trust

__all__ = [
    "DEFAULT_LIFETIME",
    "ROLES",
    "Authority",
    "Credentials",
    "Identity",
    "Role",
    "ServerCheck",
    "Token",
    "Trust",
    "diagnose",
]
