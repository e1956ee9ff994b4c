"""Who is at the other end: certificates, the CA that issues them, and the check on each request.

Nothing here imports torch or grpc.
"""

from gradward._identity.authority import Authority
from gradward._identity.credentials import Credentials
from gradward._identity.diagnosis import diagnose
from gradward._identity.hsm import Token
from gradward._identity.identity import ROLES, Identity, Role
from gradward._identity.profile import DEFAULT_LIFETIME
from gradward._identity.servers import ServerCheck
from gradward._identity.trust import Trust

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
