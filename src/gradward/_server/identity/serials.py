"""Serial numbers that tie a certificate to its renewals.

The first certificate for a key has a random serial that ends in 64 zero bits. Each renewal keeps the upper
bits and draws the lower ones. So one entry in a revocation list covers every renewal, however many there were
and whenever they were made, and the CA need not remember them all.
"""

import secrets

_BITS, _OWN_BITS = 159, 64  # X.509 allows 20 octets, with a sign.


def first() -> int:
    return 1 << (_BITS - 1) | secrets.randbits(_BITS - 1 - _OWN_BITS) << _OWN_BITS


def renewal(origin: int) -> int:
    return origin | 1 + secrets.randbelow((1 << _OWN_BITS) - 1)


def origin(serial: int) -> int:
    """The serial of the first certificate in this one's line. Other CAs' serials are mostly shorter."""
    return serial >> _OWN_BITS << _OWN_BITS if serial.bit_length() == _BITS else serial
