"""Webhooks against real HTTP and TLS servers."""

import json
import re
import ssl
from dataclasses import replace
from pathlib import Path

import pytest

from gradward import Event, live
from gradward._evidence.live import channel
from gradward._evidence.live.receiver import DeliveryError, QueuedEvent
from gradward._evidence.live.webhook import WebhookSender
from tests.evidence.live.samples import ALONE, DEADLINE, HOSTILE, named, rank, until
from tests.evidence.live.servers import Hook, make_certificate


def test_the_payload_is_the_golden_one(keep):
    hook = keep(Hook().listen())
    event = Event("loss_spike", 40, "The loss is nan.", (), {"value": float("nan"), "expected": 0.5})
    verdict = {"worker": 3, "since": 0, "parameters": ("4.bias",), "host": None, "far": [-float("inf")]}
    sender = WebhookSender(live.Webhook(hook.url), rank(0, writes_log=True))
    for each in (event, replace(named(), data=verdict)):
        sender.deliver(QueuedEvent(each, 1_800_000_000.25, 0))
    assert hook.received == json.loads((Path(__file__).parent / "golden" / "webhook-v1.json").read_text())


def test_path_headers_and_login_arrive(deliver, keep):
    hook = keep(Hook().listen())
    url = hook.url.replace("//", "//me:p%40ss@") + "/a/b?c=d#e"
    deliver(live.Webhook(url, headers={"X-Token": "t", "user-agent": "mine"}), named())
    ((path, headers),) = hook.requests
    assert path == "/a/b?c=d"
    assert (headers["X-Token"], headers["Authorization"]) == ("t", "Basic bWU6cEBzcw==")
    assert (headers["Content-Type"], headers.get_all("User-Agent")) == ("application/json", ["mine"])


def test_markup_stays_text_in_a_chat(deliver, keep):
    hook = keep(Hook().listen())
    long = Event("named", 1, "é" * 10_000)
    deliver(live.Webhook(hook.url), named(HOSTILE), long, place=replace(ALONE, run=HOSTILE, host=HOSTILE))
    for alert in hook.received:
        assert re.fullmatch("gradward warning: `[^`<>]{100,2100}`", alert["text"])
        assert alert["text"].isprintable()
    assert [alert["workers"] for alert in hook.received] == [[HOSTILE], []]


@pytest.mark.usefixtures("hurry")
def test_passing_failures_are_tried_again_in_order(dispatch, keep, troubles):
    hook = keep(Hook(503, 429, b"", b"not HTTP\r\n").listen())
    dispatch(live.Webhook(hook.url), named(1), named(2))
    until(lambda: len(hook.received) == 2)
    assert [alert["workers"] for alert in hook.received] == [[1], [2]]
    assert not troubles


@pytest.mark.usefixtures("hurry")
@pytest.mark.parametrize(("status", "tries"), [(500, len(channel.PAUSES) + 1), (404, 1), (302, 1), (307, 1)])
def test_tries_are_bounded_and_no_redirect_is_followed(status, tries, dispatch, keep, troubles):
    hook, other = keep(Hook(*[status] * tries).listen()), keep(Hook().listen())
    hook.elsewhere = other.url
    dispatch(live.Webhook(f"{hook.url}/SECRET"), named(1), named(2))
    until(lambda: hook.received and troubles)
    assert (len(hook.requests), hook.received[0]["workers"], other.requests) == (tries + 1, [2], [])
    assert f"Webhook('{hook.url}/...') failed: HTTP status {status}" in troubles[0]
    assert "SECRET" not in troubles[0]


@pytest.mark.usefixtures("persist")
def test_a_server_that_refuses_then_hangs_then_works_gets_the_alert(dispatch, keep, troubles):
    hook = keep(Hook(None))
    webhook = live.Webhook(hook.url, timeout=0.2)
    dispatch(webhook, named())
    with pytest.raises(DeliveryError, match="refused"):
        WebhookSender(webhook, ALONE).deliver(QueuedEvent(named(), 0, 0))
    hook.listen()
    assert until(lambda: hook.received)[0]["kind"] == "named"
    assert not troubles


def test_closing_cuts_the_pauses_short(deliver, keep, troubles, monkeypatch):
    monkeypatch.setattr(channel, "PAUSES", (10 * DEADLINE,) * 6)
    hook = keep(Hook(*[b"HTTP/SECRET\r\n"] * 9).listen())
    deliver(live.Webhook(hook.url), named())
    assert len(hook.requests) == 2
    assert "failed: BadStatusLine." in troubles[0]


def test_a_server_that_hangs_is_left_behind(dispatch, keep, troubles):
    hook = keep(Hook(None).listen())
    dispatcher = dispatch(live.Webhook(hook.url, timeout=300), named(1), named(2))
    until(lambda: hook.requests)
    dispatcher.close(0.05)
    assert "had 2 events left to take" in until(lambda: troubles)[0]


def test_loopback_needs_no_proxy(deliver, keep, monkeypatch):
    hook, proxy = keep(Hook().listen()), keep(Hook().listen())
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    deliver(live.Webhook(hook.url), named())
    assert (len(hook.received), proxy.requests) == (1, [])


@pytest.mark.parametrize(
    ("address", "trusted", "refusal"),
    [("127.0.0.1", True, None), ("127.0.0.1", False, "self.signed"), ("127.0.0.2", True, "mismatch")],
)
def test_certificates_are_verified(address, trusted, refusal, deliver, keep, troubles, tmp_path, monkeypatch):
    certificate = make_certificate(tmp_path / "server.pem", address)
    hook = keep(Hook(certificate=certificate).listen())
    monkeypatch.setattr(ssl, "_create_default_https_context", ssl._create_unverified_context)
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    deliver(live.Webhook(hook.url), named())
    assert (len(hook.requests), len(troubles)) == ((0, 1) if refusal else (1, 0))
    assert all(re.search(f"certificate was refused.*{refusal}.*SSL_CERT_FILE", text) for text in troubles)
