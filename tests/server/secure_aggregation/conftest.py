import functools

import pytest

from gradward._server.secure_aggregation.keys import KeyVerifier


@pytest.fixture
def keys_verified_once(monkeypatch):
    """For tests of many steps, in which no certificate expires or is revoked."""
    monkeypatch.setattr(KeyVerifier, "verify", functools.cache(KeyVerifier.verify))
