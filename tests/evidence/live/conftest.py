import contextlib

import pytest

from gradward._evidence import Dispatcher, check_listeners
from gradward._evidence.live import channel
from tests.evidence.live.samples import ALONE, DEADLINE


@pytest.fixture
def keep():
    """Closes what it is given when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def troubles():
    return []


@pytest.fixture
def dispatch(troubles):
    """Opens listeners, and sends them the events."""
    opened = []

    def on_trouble(kind, message):
        assert kind == "receiver_failed"
        troubles.append(message)

    def make(on_event, *events, place=ALONE):
        opened.append(dispatcher := Dispatcher(check_listeners(on_event), place, on_trouble))
        for event in events:
            dispatcher.send(event)
        return dispatcher

    yield make
    for dispatcher in opened:
        dispatcher.close(0)


@pytest.fixture
def deliver(dispatch):
    return lambda *arguments, **keywords: dispatch(*arguments, **keywords).close(DEADLINE)


@pytest.fixture
def hurry(monkeypatch):
    monkeypatch.setattr(channel, "PAUSES", (0.001,) * len(channel.PAUSES))


@pytest.fixture
def persist(monkeypatch):
    """Quick retries, for as long as a test may take to bring its server back."""
    monkeypatch.setattr(channel, "PAUSES", (0.01,) * 100 * DEADLINE)
