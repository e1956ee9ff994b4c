"""Alerts as JSON over HTTP."""

import base64
import functools
import html
import http.client
import json
import math
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from gradward._base.events import severity
from gradward._base.text import printable
from gradward._evidence.live.addresses import is_loopback, split_webhook
from gradward._evidence.live.alerts import AlertSender, alert_id, timestamp
from gradward._evidence.live.listeners import Webhook
from gradward._evidence.live.receiver import DeliveryError, Post, RankInfo
from gradward._evidence.live.text import cause, clipped

FORMAT, VERSION = "gradward.alert", 1
_LONGEST_TEXT = 2000
_PASSING = {408, 425, 429}


class WebhookSender(AlertSender):
    def __init__(self, webhook: Webhook, place: RankInfo) -> None:
        super().__init__(repr(webhook), place)
        parts = split_webhook(webhook.url)
        login, _, netloc = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=netloc, fragment="").geturl()
        self._is_local, self._timeout = is_loopback(parts.hostname or ""), webhook.timeout
        self._headers = {"Content-Type": "application/json", "User-Agent": "gradward"}
        if login:
            pair = unquote_to_bytes(login if ":" in login else f"{login}:")
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        self._headers.update(webhook.headers)

    def take(self, post: Post) -> None:
        body = json.dumps(payload(post, self._place), allow_nan=False).encode()
        request = urllib.request.Request(self._url, body, self._headers, method="POST")
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                status = response.status
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise _failure(error.reason if isinstance(error, urllib.error.URLError) else error) from None
        if 300 <= status < 400:
            raise DeliveryError(f"HTTP status {status}, and redirects are not followed", passing=False)
        if not 200 <= status < 300:
            raise DeliveryError(f"HTTP status {status}", passing=status >= 500 or status in _PASSING)

    @functools.cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        """Without the stock handler for redirects, which would take the headers to another host."""
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler({} if self._is_local else None))
        opener.add_handler(urllib.request.HTTPHandler())
        # The default context is a global, which scripts often replace with one that verifies nothing.
        opener.add_handler(urllib.request.HTTPSHandler(context=ssl.create_default_context()))
        return opener


def _failure(error: object) -> DeliveryError:
    if isinstance(error, ssl.SSLCertVerificationError):
        fix = "for a private authority, set SSL_CERT_FILE"
        return DeliveryError(f"its certificate was refused ({cause(error)}); {fix}", passing=False)
    return DeliveryError(cause(error), passing=True)


def payload(post: Post, place: RankInfo) -> dict[str, Any]:
    event = post.event
    return {
        "format": FORMAT,
        "version": VERSION,
        "id": alert_id(post, place),
        "time": timestamp(post),
        "run": place.run,
        "attempt": place.attempt,
        "sender": {"worker": place.worker, "host": place.host},
        "kind": event.kind,
        "severity": severity(event.kind),
        "step": event.step,
        "workers": _strict(event.workers),
        "message": event.message,
        "data": _strict(event.data),
        "text": _for_chat(post, place),
    }


def _for_chat(post: Post, place: RankInfo) -> str:
    """A code span stops Markdown and mentions. Slack reads <...> even there, unless it is escaped."""
    run = "" if place.run is None else f"run {place.run}, "
    rank = "" if place.worker is None else f"rank {place.worker} on "
    words = clipped(printable(f"{post.event.message} ({run}from {rank}{place.host})"), _LONGEST_TEXT)
    span = html.escape(words.replace("`", "'"), quote=False)
    return f"gradward {severity(post.event.kind)}: `{span}`"


def _strict(value: object) -> object:
    """JSON has no NaN or infinity. They are spelt as in the audit log."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value if value is None or isinstance(value, int | str) else str(value)
