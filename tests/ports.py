"""Ports for the servers that tests start later, or start again."""

import contextlib
import socket

# Below those that the system hands out, so that no other test's connection can take one meanwhile.
_PORTS, _SPAN = iter(range(20000, 24000)), 4000
_claims = []


def free_port():
    """A port on loopback, for TCP and UDP, that no other call gets while this process lives."""
    for port in _PORTS:
        claim = socket.socket(type=socket.SOCK_DGRAM)
        with contextlib.suppress(OSError):
            claim.bind(("127.0.0.1", port + _SPAN))  # Other test processes try this first too.
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            _claims.append(claim)
            return port
        claim.close()
    raise AssertionError("No port is free.")
