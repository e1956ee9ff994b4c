import functools

import pytest

from gradward._server.protocol.masked.cards import CardReader


@pytest.fixture
def cards_read_once(monkeypatch):
    """For tests of many steps, in which no certificate expires or is revoked."""
    monkeypatch.setattr(CardReader, "verify", functools.cache(CardReader.verify))
