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
from gradward._evidence.live.receiver import DeliveryError, QueuedEvent, RankInfo, cause_of, clipped

FORMAT, VERSION = "gradward.alert", 1
_LONGEST_TEXT = 2000
_RETRYABLE = {408, 425, 429}


class WebhookSender(AlertSender):
    """Posts each alert to a webhook, with verified TLS and without following redirects."""

    def __init__(self, webhook: Webhook, rank_info: RankInfo) -> None:
        super().__init__(repr(webhook), rank_info)
        parts = split_webhook(webhook.url)
        login, _, netloc = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=netloc, fragment="").geturl()
        self._is_local, self._timeout = is_loopback(parts.hostname or ""), webhook.timeout
        self._headers = {"Content-Type": "application/json", "User-Agent": "gradward"}
        if login:
            pair = unquote_to_bytes(login if ":" in login else f"{login}:")
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        self._headers.update(webhook.headers)

    def deliver(self, queued: QueuedEvent) -> None:
        body = json.dumps(payload(queued, self._rank_info), allow_nan=False).encode()
        request = urllib.request.Request(self._url, body, self._headers, method="POST")
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                status = response.status
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise _failure(error.reason if isinstance(error, urllib.error.URLError) else error) from None
        if 300 <= status < 400:
            raise DeliveryError(f"HTTP status {status}, and redirects are not followed", retryable=False)
        if not 200 <= status < 300:
            raise DeliveryError(f"HTTP status {status}", retryable=status >= 500 or status in _RETRYABLE)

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
        return DeliveryError(f"its certificate was refused ({cause_of(error)}); {fix}", retryable=False)
    return DeliveryError(cause_of(error), retryable=True)


def payload(queued: QueuedEvent, rank_info: RankInfo) -> dict[str, Any]:
    event = queued.event
    return {
        "format": FORMAT,
        "version": VERSION,
        "id": alert_id(queued, rank_info),
        "time": timestamp(queued),
        "run": rank_info.run,
        "attempt": rank_info.attempt,
        "sender": {"worker": rank_info.worker, "host": rank_info.host},
        "kind": event.kind,
        "severity": severity(event.kind),
        "step": event.step,
        "workers": _strict(event.workers),
        "message": event.message,
        "data": _strict(event.data),
        "text": _for_chat(queued, rank_info),
    }


def _for_chat(queued: QueuedEvent, rank_info: RankInfo) -> str:
    """A code span stops Markdown and mentions. Slack reads <...> even there, unless it is escaped."""
    run = "" if rank_info.run is None else f"run {rank_info.run}, "
    rank = "" if rank_info.worker is None else f"rank {rank_info.worker} on "
    words = clipped(printable(f"{queued.event.message} ({run}from {rank}{rank_info.host})"), _LONGEST_TEXT)
    span = html.escape(words.replace("`", "'"), quote=False)
    return f"gradward {severity(queued.event.kind)}: `{span}`"


def _strict(value: object) -> object:
    """JSON has no NaN or infinity. They are spelt as in the audit log."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value if value is None or isinstance(value, int | str) else str(value)
